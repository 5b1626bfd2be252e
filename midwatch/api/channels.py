"""Routes: the channels that notifications go to."""

from fastapi import APIRouter
from pydantic import SecretStr

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit, StrictBody
from midwatch.model.notifications import ChannelInfo
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.service.notifications import channels

router = APIRouter(prefix=f"{TENANT}/channels", tags=["channels"])


class NewChannel(StrictBody):
    url: SecretStr


@router.get("")
def list_channels(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[ChannelInfo]:
    """The channels by name, without their URLs."""
    return channels.page(ctx, caller, tenant, after, limit)


@router.put("/{name}")
def add_channel(
    ctx: ContextDep, caller: CallerDep, tenant: str, name: str, channel: NewChannel
) -> ChannelInfo:
    """Add a channel, or replace its Apprise URL."""
    return channels.add(ctx, caller, tenant, name, channel.url.get_secret_value())


@router.delete("/{name}", status_code=204)
def remove_channel(ctx: ContextDep, caller: CallerDep, tenant: str, name: str) -> None:
    """Remove a channel, and its pending notifications."""
    channels.remove(ctx, caller, tenant, name)


@router.post("/{name}/test")
def test_channel(ctx: ContextDep, caller: CallerDep, tenant: str, name: str) -> ChannelInfo:
    """Send a message now. If it does not arrive, the reply is a conflict that says why."""
    return channels.send_test(ctx, caller, tenant, name)
