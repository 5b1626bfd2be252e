"""Signing in, with a link or a key, and out."""

import re
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse

from midwatch.console.rendering import render
from midwatch.console.request_context import (
    Browser,
    BrowserDep,
    FormDep,
    UncheckedFormDep,
    checked_form,
)
from midwatch.console.routing import Pages
from midwatch.model.access import Caller
from midwatch.model.errors import Unauthenticated
from midwatch.service.tenants import sessions

router = Pages()

_Next = Annotated[str, Query(alias="next")]
# A browser reads `//host` and `/\host` as another site, also with a tab in between.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/sign-in")
def ask_for_key(browser: BrowserDep, wanted: _Next = "/") -> Response:
    # Another tab may have signed in since this one was redirected here.
    if "next" in browser.request.query_params and _caller(browser):
        return _go_to(wanted)
    return _sign_in_page(browser, wanted)


@router.post("/sign-in")
def with_key(browser: BrowserDep, form: UncheckedFormDep, wanted: _Next = "/") -> Response:
    # Another tab may have changed the cookie, and so the token, since this form was drawn.
    if not _is_from_our_page(browser.request):
        checked_form(browser, form)
    try:
        return _start_session(browser, sessions.with_key(browser.ctx, form.text("key")), wanted)
    except Unauthenticated:
        return _sign_in_page(browser, wanted, "That key is unknown or was revoked; check it.")


@router.get("/sign-in/{token}")
def follow_link(browser: BrowserDep, token: str) -> Response:
    # Ask first, or any site could replace the user's session with its own (login CSRF).
    if browser.request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        return _sign_in_page(browser, "/", link=token)
    return _with_link(browser, token)


@router.post("/sign-in/{token}")
def confirm_link(browser: BrowserDep, _checked: FormDep, token: str) -> Response:
    return _with_link(browser, token)


def _with_link(browser: Browser, token: str) -> Response:
    try:
        return _start_session(browser, sessions.with_link(browser.ctx, token), "/")
    except Unauthenticated as error:
        return _sign_in_page(browser, "/", str(error))


@router.form("/sign-out")
def sign_out(browser: BrowserDep) -> Response:
    sessions.sign_out(browser.ctx, browser.token)
    return RedirectResponse("/sign-in", 303)


def _sign_in_page(
    browser: Browser, wanted: str, refusal: str | None = None, link: str = ""
) -> Response:
    values = {
        "link": link,
        "req": None,
        "csrf": browser.csrf,
        "wanted": wanted,
        "refusal": refusal,
    }
    return browser.set_cookie(
        render("sign_in.html", browser.request, 401 if refusal else 200, **values)
    )


def _start_session(browser: Browser, token: str, wanted: str) -> Response:
    # Keep a session of the same caller, or the forms in other tabs would stop working.
    if _caller(browser) == sessions.caller_of(browser.ctx, token):
        sessions.sign_out(browser.ctx, token)
    else:
        sessions.sign_out(browser.ctx, browser.token)
        browser.token = token
    return browser.set_cookie(_go_to(wanted))


def _go_to(wanted: str) -> Response:
    return RedirectResponse(wanted if _OWN_PATH.fullmatch(wanted) else "/", 303)


def _caller(browser: Browser) -> Caller | None:
    try:
        return sessions.caller_of(browser.ctx, browser.token)
    except Unauthenticated:
        return None


def _is_from_our_page(request: Request) -> bool:
    """Over plain HTTP to another machine, a browser sends only the origin."""
    own = f"{request.url.scheme}://{request.url.netloc}"
    headers = request.headers
    return headers.get("Sec-Fetch-Site") == "same-origin" or headers.get("Origin") == own
