"""Delivering the outbox: at least once, and twice only if a worker dies while sending."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import structlog

from midwatch.model.access import Tenant
from midwatch.model.errors import MidwatchError
from midwatch.model.notifications import (
    COALESCE_WINDOW,
    MAX_RETRY_AGE,
    TAIL_BYTES,
    last_lines,
    retry_delay,
)
from midwatch.model.text.escape import visible
from midwatch.records import notifications, runs, tenants
from midwatch.records.notifications import Channel, Notification
from midwatch.service import logs
from midwatch.service.context import Context
from midwatch.service.notifications import channels, sender
from midwatch.service.notifications.sender.messages import Envelope, Message, SendResult

_BATCH = 16
_CLAIM_TIMEOUT = timedelta(minutes=2)  # Longer than sending one batch can take.
_LATE = timedelta(minutes=2)

_log = structlog.get_logger()


def deliver(ctx: Context, *, alerts: bool = False) -> None:
    """Send the oldest ready notification of each channel, and so on until none is ready.

    Alerts about Midwatch itself are sent apart from the rest, which may wait for the file store.
    """
    while ready := _ready(ctx, alerts):
        claimed: list[tuple[Notification, Channel, Envelope]] = []
        for notification in ready:
            if channel := _claim(ctx, notification):
                try:
                    claimed.append((notification, channel, _envelope(ctx, notification, channel)))
                except MidwatchError as error:
                    _record_result(
                        ctx, notification, channel, SendResult(error=str(error).removesuffix("."))
                    )
        if claimed:
            results = sender.send_all([each[2] for each in claimed], ctx.settings.egress_ca_file)
            for (notification, channel, _), result in zip(claimed, results, strict=True):
                _record_result(ctx, notification, channel, result)


def send_now(ctx: Context, messages: Sequence[tuple[Tenant, Channel, Message]]) -> Iterator[bool]:
    """Send without the database, and so without retries. Yields whether each one arrived."""
    for start in range(0, len(messages), _BATCH):
        batch = [channels.envelope_for(ctx, *each) for each in messages[start : start + _BATCH]]
        yield from (not sent.error for sent in sender.send_all(batch, ctx.settings.egress_ca_file))


def _ready(ctx: Context, alerts: bool) -> list[Notification]:
    with ctx.db.read() as tx:
        return notifications.ready(tx, ctx.now(), _BATCH, alerts)


def _claim(ctx: Context, notification: Notification) -> Channel | None:
    """Claim it for this worker. None if another has it, or a repeat was coalesced into it."""
    with ctx.db.write(notification.tenant_id) as tx:
        if notifications.claim(tx, notification, until=ctx.now() + _CLAIM_TIMEOUT):
            return notifications.channel(tx, notification.tenant_id, notification.channel)
    return None


def _envelope(ctx: Context, notification: Notification, channel: Channel) -> Envelope:
    with ctx.db.read() as tx:
        tenant = tenants.get(tx, notification.tenant_id)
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
    message = Message(notification.kind, visible(notification.title), "\n\n".join(parts))
    return channels.envelope_for(ctx, tenant, channel, message)


def _record_result(
    ctx: Context, notification: Notification, channel: Channel, result: SendResult
) -> None:
    now = ctx.now()
    with ctx.db.write(notification.tenant_id) as tx:
        channels.record_result(ctx, tx, channel, result)
        if not result.error:
            notifications.update(tx, notification.id, send_at=None, sent_at=now)
        elif now - notification.posted_at < MAX_RETRY_AGE:
            notifications.update(
                tx, notification.id, send_at=now + retry_delay(notification.tries + 1)
            )
        else:
            notifications.remove(tx, notification.id)
        notifications.remove_sent(tx, notification.tenant_id, before=now - COALESCE_WINDOW)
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
