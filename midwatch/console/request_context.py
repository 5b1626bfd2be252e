"""A console request's session, caller and tenant, and the CSRF check of its form."""

import hashlib
import hmac
import json
import secrets
import time
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

from fastapi import Depends, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from markupsafe import Markup
from starlette.datastructures import FormData, UploadFile

from midwatch.console import messages
from midwatch.console.rendering import render
from midwatch.model.access import Caller, Right, Role
from midwatch.model.audit.entry import Entry
from midwatch.model.errors import Forbidden, Invalid, RateLimited
from midwatch.model.names import DEFAULT_TENANT
from midwatch.model.rate_limit import RateLimiter
from midwatch.model.reports.audit_text import describe_entry
from midwatch.model.runs.run import Record
from midwatch.model.schedules.cron import read_timezone
from midwatch.service.admin import health
from midwatch.service.context import Context
from midwatch.service.reports.details import tenant_of_run
from midwatch.service.reports.people import key_holder
from midwatch.service.tenants import sessions

After = Annotated[str | None, Query(max_length=8192, pattern=r"^[^\x00]*$")]

_MAX_NOTICES, _MAX_NOTICE = 8, 400
_REFUSAL = "That form is out of date or came from another site; reload the page."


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
    _holders: dict[str, tuple[str | None, Role] | None] = field(default_factory=dict)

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

    def people(self, text: str) -> str:
        """An actor, or a sentence with actors in it, by name and role."""

        def holder(key_id: str) -> tuple[str | None, Role] | None:
            if key_id not in self._holders:
                self._holders[key_id] = key_holder(self.ctx, self.tenant, key_id)
            return self._holders[key_id]

        return messages.with_people(text, holder)

    def explain(self, message: str, run: Record | None = None) -> Markup:
        """A service's message, which may be about this run, as HTML."""
        workspace = run["workspace"] if run else self.browser.request.path_params.get("workspace")
        task = run["task"] if run else None
        return messages.with_links(self.people(message), self.url, task=task, workspace=workspace)

    def describe(self, entry: Entry) -> str:
        text = describe_entry(entry)  # Other kinds quote a job, whose words must stay as they are.
        return self.people(text) if entry["kind"] == "run.admitted" else text

    def notice(self, *notices: tuple[str, str]) -> str:
        """For a redirect's `notice`: tones and texts, signed so that a link cannot inject any."""
        shown = [(tone, text[:_MAX_NOTICE]) for tone, text in notices[:_MAX_NOTICES]]
        if more := len(notices) - len(shown):
            shown.append((notices[-1][0], f"There are {more:,} more like these."))
        packed = urlsafe_b64encode(zlib.compress(json.dumps(shown).encode())).decode()
        return f"{packed}.{self._signature(packed)}"

    def notices(self) -> list[tuple[str, str]]:
        packed, _, signature = self.browser.request.query_params.get("notice", "").partition(".")
        if not hmac.compare_digest(signature.encode(), self._signature(packed).encode()):
            return []
        return [
            (tone, text) for tone, text in json.loads(zlib.decompress(urlsafe_b64decode(packed)))
        ]

    def _signature(self, text: str) -> str:
        return hmac.new(
            self.browser.token.encode(), f"notice {text}".encode(), "sha256"
        ).hexdigest()

    def url(self, *segments: str, **query: object) -> str:
        """The tenant goes in each link and not in the session, so that tabs cannot mix them up."""
        if self.tenant != (self.caller.tenant or DEFAULT_TENANT):
            query = {"tenant": self.tenant, **query}
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        path = "/".join(quote(segment, safe="") for segment in segments)
        return f"/{path}?{given}" if given else f"/{path}"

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
    run = request.path_params.get("run_id") or request.query_params.get("run")
    if run and caller.may(Right.OPERATE):  # A notification's links name no tenant.
        tenant = tenant_of_run(browser.ctx, caller, run) or tenant
    req = request.state.req = RequestContext(
        browser, caller, tenant or caller.tenant or DEFAULT_TENANT, zone
    )
    return req


RequestDep = Annotated[RequestContext, Depends(signed_in)]


async def unchecked_form(request: Request) -> AsyncIterator[Form]:
    # Another port of this host can set our cookie, so the token alone would not be proof.
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise Forbidden(_REFUSAL)
    async with request.form() as data:
        yield Form(data)


UncheckedFormDep = Annotated[Form, Depends(unchecked_form)]


def checked_form(browser: BrowserDep, form: UncheckedFormDep) -> Form:
    if not hmac.compare_digest(form.text("csrf").encode(errors="replace"), browser.csrf.encode()):
        raise Forbidden(_REFUSAL)
    return form


FormDep = Annotated[Form, Depends(checked_form)]
