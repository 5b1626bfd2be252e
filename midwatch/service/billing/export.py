"""Pushing the ledger to a billing system. The database, not the workflow, knows what was sent."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from temporalio.exceptions import WorkflowAlreadyStartedError

from midwatch.model.access import Caller, Right
from midwatch.model.billing import export
from midwatch.model.billing.export import ExportRequest, ExportResult
from midwatch.model.billing.usage import PushStatus, SetAside
from midwatch.model.names import DEFAULT_TENANT
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.runs.temporal_names import TASK_QUEUE
from midwatch.model.units import format_time
from midwatch.records import exports, ledger, tenants
from midwatch.service.billing import export_http, feed
from midwatch.service.billing.export_http import ExportReply
from midwatch.service.context import Context
from midwatch.service.notifications import outbox

WORKFLOW_ID = "midwatch-push-ledger"

_SCOPE = "billing"
_ROUND = 200
_FORGOTTEN = "it may have arrived, too long ago for Stripe to know a repeat; look for its id there"


@dataclass(frozen=True)
class Round:
    sent: int
    more: bool
    trouble: str | None = None
    wait: timedelta | None = None  # What the billing system asked for.


def start_push(ctx: Context) -> None:
    """Periodic: start the workflow if anything waits. Its fixed id keeps it to one at a time."""
    if ctx.settings.billing_url and _status(ctx)["waiting"]:
        with suppress(WorkflowAlreadyStartedError):
            ctx.temporal.call(
                lambda client: client.start_workflow(
                    export.WORKFLOW, id=WORKFLOW_ID, task_queue=TASK_QUEUE
                )
            )


def push_round(ctx: Context) -> Round:
    """Send some of what waits."""
    if not ctx.settings.billing_url:
        return Round(sent=0, more=False)
    _pack(ctx)
    form, now = ctx.settings.billing_format, ctx.now()
    with ctx.db.write(_SCOPE) as tx:
        batch = exports.waiting(tx, form, _ROUND)
        # Noted first, as this process may die between a request and its answer.
        exports.update(tx, (replace(p, in_doubt_since=p.in_doubt_since or now) for p in batch))
    forgotten = ExportReply(ExportResult.REFUSED, _FORGOTTEN)
    receipts = {p.id: forgotten for p in batch if export.could_count_twice(p, now)}
    receipts |= export_http.deliver(ctx, [p for p in batch if p.id not in receipts])

    failed = [
        r for r in receipts.values() if r.verdict in (ExportResult.LATER, ExportResult.UNKNOWN)
    ]
    trouble = failed[0].why if failed else None
    taken = [p for p in batch if p.id in receipts and receipts[p.id].verdict is ExportResult.TAKEN]
    kept = [_after(p, receipts.get(p.id), now) for p in batch if p not in taken]
    with ctx.db.write(_SCOPE) as tx:
        exports.update(tx, kept)
        push, sent = exports.push(tx, form), exports.remove(tx, taken)
        exports.put_push(tx, replace(push, sent=push.sent + sent, trouble=trouble))
    if refusals := [parcel.refusal for parcel in kept if parcel.refusal]:
        _tell_operator(ctx, refusals[0])
    wait = max((receipt.wait for receipt in failed if receipt.wait), default=None)
    return Round(sent, _status(ctx)["waiting"] > 0, trouble, wait)


def status(ctx: Context, caller: Caller) -> PushStatus:
    caller.require(Right.OPERATE)
    return _status(ctx)


def set_aside(
    ctx: Context, caller: Caller, after: str | None = None, limit: int = PAGE_SIZE
) -> Page[SetAside]:
    caller.require(Right.OPERATE)
    with ctx.db.read() as tx:
        found = exports.set_aside(tx, ctx.settings.billing_format, after or "", limit + 1)
    items: list[SetAside] = [
        {
            "id": parcel.id,
            "tenant": parcel.event.tenant,
            "time": format_time(parcel.event.time),
            "why": str(parcel.refusal),
        }
        for parcel in found
    ]
    return page_of(items, limit, lambda item: item["id"])


def retry(ctx: Context, caller: Caller) -> PushStatus:
    caller.require(Right.OPERATE)
    with ctx.db.write(_SCOPE) as tx:
        exports.release(tx, ctx.settings.billing_format)
    return _status(ctx)


def _pack(ctx: Context) -> None:
    """Turn the next events into parcels, in the transaction that moves the cursor past them."""
    form, meters = ctx.settings.billing_format, ctx.settings.billing_meters
    export.check_meters(meters)
    with ctx.db.read() as tx:
        position = exports.push(tx, form).position
        if exports.count(tx, form, aside=False) >= _ROUND:
            return
    events = feed.read(ctx, position, _ROUND)
    with ctx.db.write(_SCOPE) as tx:
        push = exports.push(tx, form)
        if events and push.position == position:
            exports.add(
                tx, form, (p for _, e in events for p in export.parcels_of(e, form, meters))
            )
            exports.put_push(tx, replace(push, position=events[-1][0]))


def _after(parcel: ExportRequest, receipt: ExportReply | None, sent_at: datetime) -> ExportRequest:
    if receipt is None:
        return parcel
    if receipt.verdict is ExportResult.REFUSED:
        return replace(parcel, refusal=receipt.why)
    if receipt.verdict is ExportResult.UNKNOWN:
        parcel = replace(parcel, in_doubt_since=parcel.in_doubt_since or sent_at)
    return replace(parcel, tries=parcel.tries + 1)


def _status(ctx: Context) -> PushStatus:
    if not ctx.settings.billing_url:
        return {"format": None, "sent": 0, "waiting": 0, "set_aside": 0, "trouble": None}
    export.check_meters(ctx.settings.billing_meters)
    form = ctx.settings.billing_format
    with ctx.db.read() as tx:
        push = exports.push(tx, form)
        return {
            "format": form,
            "sent": push.sent,
            "waiting": ledger.count_after(tx, push.position) + exports.count(tx, form, aside=False),
            "set_aside": exports.count(tx, form, aside=True),
            "trouble": push.trouble,
        }


def _tell_operator(ctx: Context, why: str) -> None:
    with ctx.db.read() as tx:
        home = tenants.find(tx, DEFAULT_TENANT)
    if home:
        title = "Some usage has not reached the billing system"
        body = f"It was set aside: {why}. `midwatch billing status` lists it."
        with ctx.db.write(home.id) as tx:
            outbox.post(ctx, tx, home.id, kind="billing", title=title, body=body, fold="billing")
