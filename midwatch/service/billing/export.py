"""Pushing the ledger to a billing system. Progress is kept in the database, not the workflow."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from temporalio.exceptions import WorkflowAlreadyStartedError

from midwatch.model.access import Caller, Right
from midwatch.model.billing import export
from midwatch.model.billing.export import ExportRequest, ExportResult
from midwatch.model.billing.usage import PushStatus, SetAside
from midwatch.model.errors import Conflict, Invalid
from midwatch.model.names import DEFAULT_TENANT
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.runs.temporal_names import TASK_QUEUE
from midwatch.model.units import format_time
from midwatch.records import exports, ledger, tenants
from midwatch.service import access
from midwatch.service.batches import batches
from midwatch.service.billing import export_http, feed
from midwatch.service.billing.export_http import ExportReply
from midwatch.service.context import Context
from midwatch.service.notifications import outbox

WORKFLOW_ID = "midwatch-push-ledger"

_SCOPE = "billing"
_BATCH = 200
_TOO_OLD = "it may have arrived, too long ago for Stripe to drop a repeat; look for its id there"
_UNCHECKED = (
    "Usage was sent all the same, but a wrong billing id would go unnoticed and uninvoiced. "
    "Let the key in MIDWATCH_BILLING_KEY read customers."
)


@dataclass(frozen=True)
class BatchResult:
    sent: int
    more: bool
    error: str | None = None
    retry_after: timedelta | None = None


def start_push(ctx: Context) -> None:
    """Periodic: start the workflow if events are waiting. Its fixed id allows one at a time."""
    if ctx.settings.billing_url and _status(ctx)["waiting"]:
        with suppress(WorkflowAlreadyStartedError):
            ctx.temporal.call(
                lambda client: client.start_workflow(
                    export.WORKFLOW, id=WORKFLOW_ID, task_queue=TASK_QUEUE
                )
            )


def push_batch(ctx: Context) -> BatchResult:
    """Send the next batch of waiting requests, and record the result of each."""
    if not ctx.settings.billing_url:
        return BatchResult(sent=0, more=False)
    _queue_requests(ctx)
    form, now = ctx.settings.billing_format, ctx.now()
    with ctx.db.write(_SCOPE) as tx:
        batch = exports.waiting(tx, form, _BATCH)
        # Mark them in doubt first, as this process may die between a request and its response.
        exports.update(tx, (replace(r, in_doubt_since=r.in_doubt_since or now) for r in batch))
    too_old = ExportReply(ExportResult.REFUSED, _TOO_OLD)
    replies = {r.id: too_old for r in batch if export.could_count_twice(r, now)}
    replies |= export_http.deliver(ctx, [r for r in batch if r.id not in replies])

    retryable = (ExportResult.RETRY, ExportResult.UNKNOWN)
    failed = [reply for reply in replies.values() if reply.result in retryable]
    error = failed[0].why if failed else None
    accepted = {key for key, reply in replies.items() if reply.result is ExportResult.ACCEPTED}
    kept = [_with_reply(r, replies.get(r.id), now) for r in batch if r.id not in accepted]
    with ctx.db.write(_SCOPE) as tx:
        exports.update(tx, kept)
        progress, sent = exports.progress(tx, form), exports.remove(tx, accepted)
        exports.put_progress(tx, replace(progress, sent=progress.sent + sent, error=error))
    if refusals := [request.refusal for request in kept if request.refusal]:
        body = f"It was set aside: {refusals[0]}. `midwatch billing status` lists it."
        _notify_operator(ctx, "billing", "Some usage has not reached the billing system", body)
    if any(reply.unchecked for reply in replies.values()):
        _notify_operator(ctx, "billing:ids", "Stripe's customer ids cannot be checked", _UNCHECKED)
    retry_after = max((reply.retry_after for reply in failed if reply.retry_after), default=None)
    return BatchResult(sent, _status(ctx)["waiting"] > 0, error, retry_after)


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
            "id": request.id,
            "tenant": request.event.tenant,
            "time": format_time(request.event.time),
            "why": str(request.refusal),
        }
        for request in found
    ]
    return page_of(items, limit, lambda item: item["id"])


def retry(ctx: Context, caller: Caller) -> PushStatus:
    caller.require(Right.OPERATE)
    with ctx.db.write(_SCOPE) as tx:
        exports.requeue(tx, ctx.settings.billing_format)
    return _status(ctx)


def resend(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    since: datetime,
    until: datetime,
    meter: str | None = None,
) -> PushStatus:
    """Queue a tenant's usage of a period again, for when Stripe took it and then rejected it."""
    tenant, settings = access.tenant(ctx, caller, tenant_name, Right.OPERATE), ctx.settings
    if not settings.billing_url or settings.billing_format != "stripe":
        raise Conflict("Nothing is pushed to Stripe; read past events from `/v1/usage/events`.")
    if tenant.billing_id is None:
        raise Conflict(f"Run `midwatch tenant set-billing-id {tenant.name} ID` first.")
    if meter is not None and meter not in settings.billing_meters:
        raise Invalid(f"That meter is not pushed; use one of {', '.join(settings.billing_meters)}.")
    meters = [meter] if meter else settings.billing_meters
    export.check_meters(meters)
    with ctx.db.read() as tx:
        events = exports.pushed_events(tx, "stripe", tenant.id, since, until)
    for batch in batches(events, _BATCH):
        again = [r for e in batch for r in export.requests_to_resend(e, tenant.billing_id, meters)]
        with ctx.db.write(_SCOPE) as tx:
            unsent = exports.unsent_meters(tx, "stripe", [event.id for event in batch])
            exports.add(tx, "stripe", (r for r in again if (r.event.id, r.meter) not in unsent))
    return _status(ctx)


def _queue_requests(ctx: Context) -> None:
    """Queue requests for the next events, in the transaction that moves the cursor past them."""
    form, meters = ctx.settings.billing_format, ctx.settings.billing_meters
    export.check_meters(meters)
    with ctx.db.read() as tx:
        position = exports.progress(tx, form).position
        if exports.count(tx, form, aside=False) >= _BATCH:
            return
    events = feed.read(ctx, position, _BATCH)
    with ctx.db.write(_SCOPE) as tx:
        progress = exports.progress(tx, form)
        if events and progress.position == position:
            exports.add(
                tx, form, (r for _, e in events for r in export.requests_for(e, form, meters))
            )
            exports.put_progress(tx, replace(progress, position=events[-1][0]))


def _with_reply(
    request: ExportRequest, reply: ExportReply | None, sent_at: datetime
) -> ExportRequest:
    if reply is None:
        return request
    if reply.result is ExportResult.REFUSED:
        return replace(request, refusal=reply.why)
    if reply.result is ExportResult.UNKNOWN:
        request = replace(request, in_doubt_since=request.in_doubt_since or sent_at)
    return replace(request, tries=request.tries + 1)


def _status(ctx: Context) -> PushStatus:
    if not ctx.settings.billing_url:
        return {"format": None, "sent": 0, "waiting": 0, "set_aside": 0, "trouble": None}
    export.check_meters(ctx.settings.billing_meters)
    form = ctx.settings.billing_format
    with ctx.db.read() as tx:
        progress = exports.progress(tx, form)
        queued = exports.count(tx, form, aside=False)
        return {
            "format": form,
            "sent": progress.sent,
            "waiting": ledger.count_after(tx, progress.position) + queued,
            "set_aside": exports.count(tx, form, aside=True),
            "trouble": progress.error,
        }


def _notify_operator(ctx: Context, topic: str, title: str, body: str) -> None:
    with ctx.db.read() as tx:
        default = tenants.find(tx, DEFAULT_TENANT)
    if default:
        with ctx.db.write(default.id) as tx:
            outbox.enqueue(
                ctx, tx, default.id, kind="billing", title=title, body=body, coalesce_key=topic
            )
