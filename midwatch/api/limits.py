"""Limits on the size and the rate of requests, applied before any route sees one."""

import time
from asyncio import Semaphore
from typing import Any
from weakref import WeakValueDictionary

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.security.utils import get_authorization_scheme_param
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from midwatch.api.errors import reply
from midwatch.model.access import Caller
from midwatch.model.errors import MidwatchError, OverLimit, RateLimited, Unauthenticated
from midwatch.model.rate_limit import RateLimiter
from midwatch.model.units import MiB, format_size
from midwatch.service.context import Context
from midwatch.service.tenants import api_keys

MAX_BODY = 1 * MiB

_LIMIT_KEY = "x-max-body-bytes"
_LOOKUPS_PER_TENANT = 2


def body_limit(size: int | None) -> dict[str, Any]:
    """`openapi_extra` for a route that takes more than MAX_BODY. None leaves it to the route."""
    return {_LIMIT_KEY: size}


def install(app: FastAPI, ctx: Context) -> None:
    app.add_middleware(_Limits, ctx)

    @app.exception_handler(_TooLarge)
    async def too_large(_request: Request, error: _TooLarge) -> JSONResponse:
        return reply(OverLimit(error.detail), error.status_code)


class _TooLarge(HTTPException):
    """An HTTPException, as FastAPI reports any other error in reading a body as a parse error."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            413,
            f"The request is over this route's limit of {format_size(limit)}; send less at once.",
        )


class _Limits:
    def __init__(self, app: ASGIApp, ctx: Context) -> None:
        self._app, self._ctx = app, ctx
        self._rates = RateLimiter(ctx.settings.rate_limit)
        self._lookups = WeakValueDictionary[str | bytes, Semaphore]()
        self._owners: dict[bytes, str] = {}  # By the hash of each key that has been accepted.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        if scope["path"].startswith("/v1/"):
            # This is middleware because a dependency runs only after the body is in memory.
            try:
                request.state.caller = await self._authenticate(request)
            except MidwatchError as error:
                return await reply(error)(scope, receive, send)
        return await self._app(scope, _bounded(request, receive), send)

    async def _authenticate(self, request: Request) -> Caller:
        scheme, key = get_authorization_scheme_param(request.headers.get("Authorization"))
        if scheme.lower() != "bearer" or not key:
            raise Unauthenticated("No API key came with the request; send it as a bearer token.")
        # Both limits are per tenant. Otherwise an owner could raise them by creating more keys.
        digest = api_keys.digest(key)
        owner = self._owners.get(digest, digest)
        # A burst waits here, and not in the thread pool ahead of other callers.
        async with self._lookups.setdefault(owner, Semaphore(_LOOKUPS_PER_TENANT)):
            try:
                caller = await run_in_threadpool(api_keys.authenticate, self._ctx, key)
            except Unauthenticated:
                self._owners.pop(digest, None)  # A revoked key must not take its tenant's turns.
                raise
        owner = self._owners[digest] = caller.tenant or caller.actor
        if not self._rates.allows(owner, time.monotonic()):
            raise RateLimited(
                f"That is over {self._ctx.settings.rate_limit} requests a second; "
                "wait a second and try again."
            )
        return caller


def _bounded(request: Request, receive: Receive) -> Receive:
    content_length = int(request.headers.get("Content-Length", 0))
    seen = 0

    def check(size: int) -> None:
        # The route is known only now: the router notes it in the scope before the body is read.
        declared = getattr(request.scope.get("route"), "openapi_extra", None) or {}
        limit = declared.get(_LIMIT_KEY, MAX_BODY)
        if limit is not None and size > limit:
            raise _TooLarge(limit)

    async def bounded_receive() -> Message:
        nonlocal seen
        check(content_length)
        message = await receive()
        seen += len(message.get("body", b""))
        check(seen)
        return message

    return bounded_receive
