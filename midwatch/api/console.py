"""The route that makes a link to the console."""

from fastapi import APIRouter, Request
from typing_extensions import TypedDict

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep
from midwatch.service.tenants import sessions

router = APIRouter(prefix=TENANT, tags=["console"])


class SignInLink(TypedDict):
    url: str


@router.post("/console-links")
def create_console_link(
    request: Request, ctx: ContextDep, caller: CallerDep, tenant: str
) -> SignInLink:
    """A link that signs one browser in as this key, if it is opened within ten minutes."""
    base = (ctx.settings.public_url or str(request.base_url)).rstrip("/")
    return {"url": f"{base}/sign-in/{sessions.new_link(ctx, caller, tenant)}"}
