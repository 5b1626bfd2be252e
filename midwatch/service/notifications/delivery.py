"""Emptying the outbox. A notice is sent at least once, and twice only if its sender dies."""

from contextlib import suppress
from datetime import datetime, timedelta

import structlog

from midwatch.model import notifications as wording
from midwatch.model.errors import MidwatchError
from midwatch.model.text.escape import visible
from midwatch.records import notifications as outbox
from midwatch.records import runs, tenants
from midwatch.records.notifications import Channel, Notification, notices
from midwatch.service import logs
from midwatch.service.context import Context
from midwatch.service.notifications import channels, sender
from midwatch.service.notifications.sender.messages import Envelope, Message, SendResult

_AT_ONCE = 16
_CLAIM = timedelta(minutes=2)  # Longer than a round can take.
_LATE = timedelta(minutes=2)

_log = structlog.get_logger()


def deliver(ctx: Context) -> None:
    """Send the oldest ready notice of each channel, and so on until none is ready."""
    while ready := _ready(ctx):
        loaded: list[tuple[Notification, Channel, Envelope]] = []
        for notice in ready:
            if channel := _claim(ctx, notice):
                try:
                    loaded.append((notice, channel, _pack(ctx, notice, channel)))
                except MidwatchError as error:
                    _settle(ctx, notice, channel, SendResult(error=str(error).removesuffix(".")))
        if loaded:
            receipts = sender.carry([each[2] for each in loaded], ctx.settings.egress_ca_file)
            for (notice, channel, _), receipt in zip(loaded, receipts, strict=True):
                _settle(ctx, notice, channel, receipt)


def _ready(ctx: Context) -> list[Notification]:
    with ctx.db.read() as tx:
        return outbox.ready(tx, ctx.now(), _AT_ONCE)


def _claim(ctx: Context, notice: Notification) -> Channel | None:
    """Make the notice ours for a while, unless another worker, or a fold, has changed it."""
    unchanged = (
        notices.c.id == notice.id,
        notices.c.tries == notice.tries,
        notices.c.events == notice.events,
    )
    with ctx.db.write(notice.tenant_id) as tx:
        if outbox.update(tx, *unchanged, tries=notice.tries + 1, send_at=ctx.now() + _CLAIM):
            return outbox.channel(tx, notice.tenant_id, notice.channel)
    return None


def _pack(ctx: Context, notice: Notification, channel: Channel) -> Envelope:
    with ctx.db.read() as tx:
        tenant = tenants.get(tx, notice.tenant_id)
        run = runs.find(tx, id=notice.run_id) if notice.run_id else None
    parts = [visible(notice.body, keep="\n")]
    if notice.events > 1:
        parts.append(f"This happened {notice.events} times since {_utc(notice.posted_at)}.")
    elif ctx.now() - notice.posted_at > _LATE:
        parts.append(f"This happened at {_utc(notice.posted_at)}.")
    if run:
        # Before the output, which a service with a limit on length cuts off.
        parts.append(f"{ctx.settings.link_base}/runs/{run.id}")
    if run and notice.kind == "failed":
        # Read only now, so that the outbox holds no output. Word matters more than its detail.
        with suppress(MidwatchError):
            if lines := wording.last_lines(logs.tail(ctx, run, wording.TAIL_BYTES)):
                parts.append("\n".join(["Last lines of output:", *(f"| {x}" for x in lines)]))
    message = Message(notice.kind, visible(notice.title), "\n\n".join(parts))
    return channels.parcel_for(ctx, tenant, channel, message)


def _settle(ctx: Context, notice: Notification, channel: Channel, receipt: SendResult) -> None:
    now, this = ctx.now(), notices.c.id == notice.id
    with ctx.db.write(notice.tenant_id) as tx:
        channels.note_receipt(ctx, tx, channel, receipt)
        if not receipt.error:
            outbox.update(tx, this, send_at=None, sent_at=now)
        elif now - notice.posted_at < wording.GIVE_UP:
            outbox.update(tx, this, send_at=now + wording.retry_delay(notice.tries + 1))
        else:
            outbox.remove(tx, this)
        outbox.remove(
            tx, notices.c.tenant_id == notice.tenant_id, notices.c.sent_at < now - wording.FOLD
        )
    if receipt.error:
        _log.warning(
            "notice not delivered",
            tenant_id=notice.tenant_id,
            channel=notice.channel,
            run_id=notice.run_id,
            error=receipt.error,
        )


def _utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
