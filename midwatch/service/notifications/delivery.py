"""Delivering the outbox: at least once, and twice only if a worker dies while sending."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import structlog

from midwatch.model.access import Tenant
from midwatch.model.errors import MidwatchError
from midwatch.model.notifications import (
    ALERT_KINDS,
    COALESCE_WINDOW,
    MAX_RETRY_AGE,
    RESULT,
    TAIL_BYTES,
    last_lines,
    retry_delay,
)
from midwatch.model.text.escape import visible
from midwatch.records import deliveries, notifications, runs, tenants
from midwatch.records.database import Transaction
from midwatch.records.notifications import Channel, Notification
from midwatch.service import logs
from midwatch.service.batches import batches
from midwatch.service.context import Context
from midwatch.service.notifications import channels, sender
from midwatch.service.notifications.sender.messages import Message, SendResult

_BATCH = 16
_CLAIM_TIMEOUT = timedelta(minutes=2)  # Longer than sending one batch can take.
_LATE = timedelta(minutes=2)

_log = structlog.get_logger()


class Prepared(NamedTuple):
    message: Message
    # Called in the transaction that records a successful send.
    on_sent: Callable[[Transaction, SendResult], None] = lambda _tx, _result: None


def deliver(ctx: Context, *, alerts: bool = False) -> None:
    """Alerts about Midwatch itself are sent apart from the rest, which may wait for storage."""
    send_ready(ctx, ALERT_KINDS if alerts else (), _prepare, _BATCH)


def send_ready(
    ctx: Context,
    kinds: Collection[str],
    prepare: Callable[[Context, Notification], Prepared],
    batch: int,
) -> None:
    """Send the oldest ready notification of each channel, and so on until none is ready."""
    while ready := _ready(ctx, kinds, batch):
        claimed, envelopes = [], []
        for notification in ready:
            if (found := _claim(ctx, notification)) is None:
                continue
            tenant, channel = found
            try:
                message, on_sent = prepare(ctx, notification)
                envelopes.append(channels.envelope_for(ctx, tenant, channel, message))
                claimed.append((notification, channel, on_sent))
            except MidwatchError as error:
                with ctx.db.write(tenant.id) as tx:
                    failure = SendResult(error=str(error).removesuffix("."))
                    _record_result(ctx, tx, notification, channel, failure)
        results = sender.send_all(envelopes, ctx.settings.egress_ca_file) if envelopes else []
        for (notification, channel, on_sent), result in zip(claimed, results, strict=True):
            with ctx.db.write(notification.tenant_id) as tx:
                _record_result(ctx, tx, notification, channel, result)
                if not result.error:
                    on_sent(tx, result)


def send_now(ctx: Context, messages: Sequence[tuple[Tenant, Channel, Message]]) -> Iterator[bool]:
    """Send without the database, and so without retries. Yields whether each one arrived."""
    for some in batches(messages, _BATCH):
        batch = [channels.envelope_for(ctx, *each) for each in some]
        yield from (not sent.error for sent in sender.send_all(batch, ctx.settings.egress_ca_file))


def _ready(ctx: Context, kinds: Collection[str], batch: int) -> list[Notification]:
    with ctx.db.read() as tx:
        return notifications.ready(tx, ctx.now(), batch, kinds)


def _claim(ctx: Context, notification: Notification) -> tuple[Tenant, Channel] | None:
    """Claim it for this worker. None if another has it, or a repeat was coalesced into it."""
    with ctx.db.write(notification.tenant_id) as tx:
        if not notifications.claim(tx, notification, until=ctx.now() + _CLAIM_TIMEOUT):
            return None
        channel = notifications.channel(tx, notification.tenant_id, notification.channel)
        return (tenants.get(tx, notification.tenant_id), channel) if channel else None


def _prepare(ctx: Context, notification: Notification) -> Prepared:
    with ctx.db.read() as tx:
        run = runs.find(tx, id=notification.run_id) if notification.run_id else None
    parts = [visible(notification.body, keep="\n")]
    if notification.events > 1:
        parts.append(
            f"This happened {notification.events} times since {_utc(notification.posted_at)}."
        )
    elif ctx.now() - notification.posted_at > _LATE:
        parts.append(f"This happened at {_utc(notification.posted_at)}.")
    if run:
        # The link goes before the output, as a service with a length limit cuts off the end.
        parts.append(f"{ctx.settings.link_base}/runs/{run.id}")
    if run and notification.kind == "failed":
        # Read the log only now, so that the outbox holds no output. Send even if it is unreadable.
        with suppress(MidwatchError):
            if lines := last_lines(logs.tail(ctx, run, TAIL_BYTES)):
                parts.append("\n".join(["Last lines of output:", *(f"| {x}" for x in lines)]))
    return Prepared(Message(notification.kind, visible(notification.title), "\n\n".join(parts)))


def _record_result(
    ctx: Context, tx: Transaction, notification: Notification, channel: Channel, result: SendResult
) -> None:
    now = ctx.now()
    will_retry = now - notification.posted_at < MAX_RETRY_AGE
    channels.record_result(ctx, tx, channel, result)
    if not result.error:
        notifications.update(tx, notification.id, send_at=None, sent_at=now)
    elif will_retry:
        notifications.update(tx, notification.id, send_at=now + retry_delay(notification.tries + 1))
    else:
        notifications.remove(tx, notification.id)
    notifications.remove_sent(tx, notification.tenant_id, before=now - COALESCE_WINDOW)
    if result.error and notification.kind == RESULT and notification.run_id:
        status = "pending" if will_retry else "failed"
        deliveries.update(tx, notification.run_id, channel.name, status=status, error=result.error)
    if result.error:
        _log.warning(
            "notification not delivered",
            tenant_id=notification.tenant_id,
            channel=notification.channel,
            run_id=notification.run_id,
            error=result.error,
        )


def _utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
