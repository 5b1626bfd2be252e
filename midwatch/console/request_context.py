"""A console request's session, caller and tenant, and the CSRF check of its form."""

import hashlib
import hmac
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

from fastapi import Depends, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.datastructures import FormData, UploadFile

from midwatch.console.rendering import render
from midwatch.model.access import Caller, Right
from midwatch.model.errors import Forbidden, Invalid, RateLimited
from midwatch.model.names import DEFAULT_TENANT
from midwatch.model.rate_limit import RateLimiter
from midwatch.model.schedules.cron import read_timezone
from midwatch.service.admin import health
from midwatch.service.context import Context
from midwatch.service.tenants import sessions

After = Annotated[str | None, Query(max_length=8192, pattern=r"^[^\x00]*$")]


class ConsoleState(NamedTuple):
    ctx: Context
    rates: RateLimiter


class Browser:
    """The browser's cookie: the session token once signed in, and the source of the CSRF token."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.ctx: Context = request.app.state.console.ctx
        # Cookies ignore ports, and two installations may share a host.
        self._cookie = f"midwatch_{self.ctx.keyring.installation().mac('cookie', b'')[:4].hex()}"
        self.token = request.cookies.get(self._cookie) or secrets.token_urlsafe(32)

    @property
    def csrf(self) -> str:
        return hashlib.sha256(f"csrf {self.token}".encode()).hexdigest()

    def set_cookie(self, response: Response) -> Response:
        secure = self.request.url.scheme == "https" or self.ctx.settings.link_base.startswith(
            "https:"
        )
        lifetime = int(sessions.LIFETIMES["session"].total_seconds())
        # Lax and not Strict, so that a link in a notification arrives signed in.
        response.set_cookie(
            self._cookie, self.token, lifetime, secure=secure, httponly=True, samesite="lax"
        )
        return response


@dataclass
class RequestContext:
    browser: Browser
    caller: Caller
    tenant: str
    zone: tzinfo

    @property
    def ctx(self) -> Context:
        return self.browser.ctx

    @property
    def service_args(self) -> tuple[Context, Caller, str]:
        """The first arguments of every service function."""
        return self.ctx, self.caller, self.tenant

    @property
    def now(self) -> datetime:
        return self.ctx.now().astimezone(self.zone)

    def faults(self) -> list[str]:
        return health.describe(self.ctx, self.caller)

    def may(self, right: str) -> bool:
        return self.caller.may(Right[right.upper()])

    def url(self, *segments: str, **query: object) -> str:
        """The tenant goes in each link and not in the session, so that tabs cannot mix them up."""
        if self.tenant != (self.caller.tenant or DEFAULT_TENANT):
            query = {"tenant": self.tenant, **query}
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return (
            "/"
            + "/".join(quote(segment, safe="") for segment in segments)
            + (given and f"?{given}")
        )

    def page(self, template: str, /, **values: Any) -> HTMLResponse:
        return render(template, self.browser.request, req=self, url=self.url, **values)

    def redirect(self, *segments: str, **query: object) -> RedirectResponse:
        return RedirectResponse(self.url(*segments, **query), 303)


class Form:
    def __init__(self, data: FormData) -> None:
        self._data = data

    @property
    def idempotency_key(self) -> str | None:
        """Unique to each rendering of the form, so that a double click starts one run."""
        nonce = self.text("once")
        return f"console-{nonce[:32]}" if nonce.isascii() and nonce.isalnum() else None

    def text(self, name: str) -> str:
        return next(iter(self.texts(name)), "")

    def texts(self, name: str) -> list[str]:
        return [value for value in self._data.getlist(name) if isinstance(value, str)]

    def files(self, name: str) -> list[UploadFile]:
        return [value for value in self._data.getlist(name) if isinstance(value, UploadFile)]

    def with_prefix(self, prefix: str) -> dict[str, str]:
        return {n.removeprefix(prefix): self.text(n) for n in self._data if n.startswith(prefix)}


BrowserDep = Annotated[Browser, Depends(Browser)]


def signed_in(request: Request, browser: BrowserDep, tenant: str | None = None) -> RequestContext:
    caller = sessions.caller_of(browser.ctx, browser.token)
    if not request.app.state.console.rates.allows(caller.tenant or caller.actor, time.monotonic()):
        raise RateLimited("That is too many pages at once; wait a second and try again.")
    zone: tzinfo = UTC
    with suppress(Invalid):
        zone = ZoneInfo(read_timezone(request.cookies.get("midwatch_zone", "UTC")))
    req = request.state.req = RequestContext(
        browser, caller, tenant or caller.tenant or DEFAULT_TENANT, zone
    )
    return req


RequestDep = Annotated[RequestContext, Depends(signed_in)]


async def checked_form(request: Request, browser: BrowserDep) -> AsyncIterator[Form]:
    refusal = Forbidden("That form is out of date or came from another site; reload the page.")
    # Another port of this host can set our cookie, so the token alone would not be proof.
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise refusal
    async with request.form() as data:
        form = Form(data)
        if not hmac.compare_digest(
            form.text("csrf").encode(errors="replace"), browser.csrf.encode()
        ):
            raise refusal
        yield form


FormDep = Annotated[Form, Depends(checked_form)]
