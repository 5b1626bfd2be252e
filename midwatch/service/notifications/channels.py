"""Channels: where a tenant's notifications go. Their URLs hold tokens, and are never shown."""

import threading

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Conflict, Invalid, NotFound, OverLimit, RateLimited
from midwatch.model.names import check_name
from midwatch.model.network.addresses import mapped_hosts
from midwatch.model.notifications import ChannelInfo
from midwatch.model.page import Page, page_of
from midwatch.model.units import format_time
from midwatch.records import deliveries, notifications
from midwatch.records.database import Transaction
from midwatch.records.notifications import Channel
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.notifications import sender
from midwatch.service.notifications.sender.messages import Envelope, Message, SendResult

MAX_CHANNELS = 20
_MAX_URL_LENGTH = 4096

_tenant_locks: dict[str, threading.Lock] = {}


def add(ctx: Context, caller: Caller, tenant_name: str, name: str, url: str) -> ChannelInfo:
    """Add a channel, or give one a new URL. Its unsent notifications go to the new URL."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    check_name("channel", name)
    url = url.strip()
    if "://" not in url or not url.isprintable() or len(url) > _MAX_URL_LENGTH:
        raise Invalid("That is not one Apprise URL; give a single line like ntfys://my-topic.")
    result = _send(ctx, tenant, _envelope(ctx, tenant, url, None))
    if result.error:
        raise Invalid(f"That URL cannot be a channel: {result.error}; {_remedy(url)}.")
    sealed = ctx.keyring.of(tenant.id).seal(_label(name), url.encode())
    with ctx.db.write(tenant.id) as tx:
        existing = {channel.name for channel in notifications.channels_of(tx, tenant.id)}
        if len(existing | {name}) > MAX_CHANNELS:
            raise OverLimit(f"A tenant may have {MAX_CHANNELS} channels; remove one first.")
        notifications.put_channel(tx, tenant.id, name, result.service, sealed)
        detail = {"channel": name, "service": result.service}
        audit_log.record(ctx, tx, tenant.id, caller.actor, "channel.added", detail)
        return info(tx, _channel(tx, tenant, name))


def page(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None, limit: int
) -> Page[ChannelInfo]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        channels = sorted(
            notifications.channels_of(tx, tenant.id), key=lambda channel: channel.name
        )
        rest = [info(tx, channel) for channel in channels if channel.name > (after or "")]
    return page_of(rest, limit, lambda channel: channel["name"])


def remove(ctx: Context, caller: Caller, tenant_name: str, name: str) -> None:
    tenant = access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    with ctx.db.write(tenant.id) as tx:
        for unsent in notifications.unsent_results(tx, tenant.id, _channel(tx, tenant, name).name):
            failure = {"status": "failed", "error": "the channel was removed"}
            deliveries.update(tx, unsent.run_id or "", name, **failure)
        notifications.remove_channel(tx, tenant.id, name)
        audit_log.record(ctx, tx, tenant.id, caller.actor, "channel.removed", {"channel": name})


def send_test(ctx: Context, caller: Caller, tenant_name: str, name: str) -> ChannelInfo:
    """Send a test message now, as a notification is sent, and raise if it does not arrive."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    with ctx.db.read() as tx:
        channel = _channel(tx, tenant, name)
    body = f"The channel {name} of the tenant {tenant.name} works."
    message = Message("test", "Midwatch test", body)
    result = _send(ctx, tenant, envelope_for(ctx, tenant, channel, message))
    with ctx.db.write(tenant.id) as tx:
        record_result(ctx, tx, channel, result)
        shown = info(tx, _channel(tx, tenant, name))
    if result.error:
        raise Conflict(
            f"The channel {name} failed: {result.error}; fix that, or give it another URL with "
            f"`midwatch channel add {name}`."
        )
    return shown


def envelope_for(ctx: Context, tenant: Tenant, channel: Channel, message: Message) -> Envelope:
    url = ctx.keyring.of(tenant.id).open(_label(channel.name), channel.sealed_url)
    return _envelope(ctx, tenant, url.decode(), message)


def record_result(ctx: Context, tx: Transaction, channel: Channel, result: SendResult) -> None:
    delivered = {} if result.error else {"delivered_at": ctx.now()}
    notifications.update_channel(
        tx, channel.tenant_id, channel.name, error=result.error, **delivered
    )


def info(tx: Transaction, channel: Channel) -> ChannelInfo:
    return {
        "name": channel.name,
        "service": channel.service,
        "delivered_at": format_time(channel.delivered_at) if channel.delivered_at else None,
        "error": channel.error,
        "waiting": notifications.count_unsent(tx, channel.tenant_id, channel.name),
    }


def _envelope(ctx: Context, tenant: Tenant, url: str, message: Message | None) -> Envelope:
    mapped = mapped_hosts(ctx.settings.egress_hosts, tenant.name)
    return Envelope(url, list(mapped.items()), message)


def _send(ctx: Context, tenant: Tenant, envelope: Envelope) -> SendResult:
    """One at a time for each tenant, since each holds a process and one of the API's threads."""
    lock = _tenant_locks.setdefault(tenant.id, threading.Lock())
    if not lock.acquire(blocking=False):
        raise RateLimited("Another of the tenant's channels is being tested; wait for that to end.")
    try:
        return sender.send_all([envelope], ctx.settings.egress_ca_file)[0]
    finally:
        lock.release()


def _channel(tx: Transaction, tenant: Tenant, name: str) -> Channel:
    channel = notifications.channel(tx, tenant.id, check_name("channel", name))
    if channel is None:
        raise NotFound(f"There is no channel {name}; `midwatch channel ls` lists them.")
    return channel


def _remedy(url: str) -> str:
    if url.lower().startswith(("http://", "https://")):
        return "for a plain webhook, write jsons:// in place of https://, or json:// for http://"
    return "give another, such as ntfys://TOPIC, mailtos://USER:PASSWORD@HOST or jsons://HOST/PATH"


def _label(name: str) -> str:
    return f"channel/{name}"
