"""Errors become HTTP replies here, and nowhere else."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from midwatch.console.routing import no_such_page
from midwatch.model import errors
from midwatch.model.errors import MidwatchError
from midwatch.model.text.escape import visible

_STATUS: dict[type, int] = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.OverLimit: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Invalid: 422,
    errors.RateLimited: 429,
    errors.Unavailable: 503,
    MidwatchError: 500,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Problem(TypedDict):
    code: str
    message: str


class ErrorReply(TypedDict):
    error: Problem


def status_of(error: MidwatchError) -> int:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)


def reply(error: MidwatchError, status: int | None = None) -> JSONResponse:
    status = status or status_of(error)
    body: ErrorReply = {"error": {"code": error.code, "message": visible(str(error), keep="\n")}}
    return JSONResponse(body, status, _HEADERS.get(status))


def install(app: FastAPI) -> None:
    @app.exception_handler(MidwatchError)
    async def midwatch_error(_request: Request, error: MidwatchError) -> JSONResponse:
        return reply(error)

    @app.exception_handler(RequestValidationError)
    async def validation_error(_request: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own reply would echo the input, which may be a secret.
        first = error.errors()[0]
        location = ".".join(str(part) for part in first["loc"])
        cause = first["msg"].removeprefix("Value error, ").rstrip(".")
        return reply(errors.Invalid(f"{location}: {cause}; /openapi.json describes the request."))

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        in_browser = "text/html" in request.headers.get("accept", "")
        if error.status_code == 404 and in_browser and not request.url.path.startswith("/v1/"):
            return no_such_page(request)
        kind = errors.NotFound if error.status_code == 404 else errors.Invalid
        response = reply(
            kind(f"{error.detail}; /openapi.json lists the routes."), error.status_code
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def internal_error(_request: Request, _error: Exception) -> JSONResponse:
        return reply(MidwatchError("Internal server error; the server's log has the details."))
