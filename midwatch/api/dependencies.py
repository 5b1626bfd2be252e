"""FastAPI dependencies and parameter types that the routes share."""

from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict

from midwatch.model.access import Caller
from midwatch.model.page import MAX_PAGE_SIZE
from midwatch.service.context import Context

TENANT = "/v1/tenants/{tenant}"

_bearer = HTTPBearer(auto_error=False)


class StrictBody(BaseModel):
    """A request body in which an unknown field is an error."""

    model_config = ConfigDict(extra="forbid")


async def _ctx(request: Request) -> Context:
    ctx: Context = request.app.state.ctx
    return ctx


ContextDep = Annotated[Context, Depends(_ctx)]


async def _caller(request: Request, _documented: Annotated[object, Depends(_bearer)]) -> Caller:
    """The caller that the `limits` middleware authenticated before the body was read."""
    caller: Caller = request.state.caller
    return caller


CallerDep = Annotated[Caller, Depends(_caller)]
After = Annotated[
    str | None,
    Query(description="`next` of the previous page.", max_length=8192, pattern=r"^[^\x00]*$"),
]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
