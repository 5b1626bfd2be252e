"""What all console routes share: session and CSRF checks, security headers and error pages."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

import structlog
from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from midwatch.console.rendering import render
from midwatch.console.request_context import checked_form, signed_in
from midwatch.model.errors import MidwatchError, NotFound, Unauthenticated

_log = structlog.get_logger()

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_ERRORS = {
    "forbidden": (403, "Not allowed"),
    "over_limit": (403, "Over a limit"),
    "not_found": (404, "Not found"),
    "conflict": (409, "Nothing was changed"),
    "invalid": (422, "That did not work"),
    "rate_limited": (429, "Too fast"),
    "unavailable": (503, "A service is down"),
}
_INTERNAL_ERROR = (500, "Something broke")


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                response = await handle(request)
            except Unauthenticated:
                response = _to_sign_in(request)
            except Exception as error:
                response = _error_page(request, error)
            return _with_security_headers(response)

        return guarded


class Pages(APIRouter):
    def __init__(self) -> None:
        super().__init__(route_class=_Route, include_in_schema=False)

    def form(self, path: str, **options: Any) -> Callable[[Callable[..., Response]], object]:
        """A POST. The session is checked before its body is read, and the CSRF token after."""
        return self.post(path, dependencies=[Depends(signed_in), Depends(checked_form)], **options)


def no_such_page(request: Request) -> Response:
    return _with_security_headers(
        _error_page(request, NotFound("There is no page here; check the link."))
    )


def _with_security_headers(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _to_sign_in(request: Request) -> Response:
    wanted = request.url.path + (request.url.query and f"?{request.url.query}")
    returning = request.method == "GET" and wanted != "/"
    return RedirectResponse("/sign-in" + returning * f"?{urlencode({'next': wanted})}", 303)


def _error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, MidwatchError):
        (status, title), message = _ERRORS.get(error.code, _INTERNAL_ERROR), str(error)
    elif isinstance(error, RequestValidationError):
        status, title = _ERRORS["invalid"]
        message = f"The address has a wrong `{error.errors()[0]['loc'][-1]}`; check the link."
    elif isinstance(error, HTTPException):
        status, title, message = error.status_code, _ERRORS["invalid"][1], error.detail
    else:
        _log.error("page_failed", route=request.scope["route"].path, exc_info=error)
        status, title = _INTERNAL_ERROR
        message = "Internal server error; the server's log has the details."
    req = getattr(request.state, "req", None)
    values = {"req": req, "url": req and req.url, "title": title, "message": message}
    return render("error.html", request, status, **values)
