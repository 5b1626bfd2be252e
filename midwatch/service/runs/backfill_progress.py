"""Advances a backfill in the transaction that ends one of its runs, so a restart loses nothing."""

from datetime import UTC, datetime, timedelta

from midwatch.model.pipelines.graph import Graph
from midwatch.model.pipelines.steps import backfill_starts
from midwatch.model.pipelines.views import BackfillStatus, BackfillView, summary
from midwatch.model.runs.run import OPEN, Status, Trigger
from midwatch.model.units import format_time
from midwatch.records import backfills, pipelines, runs, tasks
from midwatch.records.backfills import Backfill
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import lifecycle
from midwatch.service.runs.lifecycle import NewRun

_UNSUCCESSFUL = (Status.FAILED, Status.REFUSED, Status.CANCELLED)
# Temporal starts the workflows of its backfill one by one, and does not say which is the last.
_TEMPORAL_PAUSE = timedelta(seconds=30)


def run_ended(ctx: Context, tx: Transaction, run: Run) -> None:
    backfill = backfills.find(tx, id=run.backfill)
    if backfill is None or not backfill.is_running:
        return
    was_barred = run.status is Status.REFUSED or (run.status is Status.CANCELLED and run.reason)
    stops = was_barred and run.task in tasks.graph(tx, run.tenant_id).with_ancestors(backfill.task)
    message = run.message if stops else backfill.message
    advance(ctx, tx, backfills.update(tx, backfill, ctx.now(), message=message))


def advance(ctx: Context, tx: Transaction, backfill: Backfill) -> Backfill:
    """Start as many due times as `parallel` allows, or end the backfill."""
    in_flight = len(backfills.times_with(tx, backfill.id, OPEN))
    graph, position = tasks.graph(tx, backfill.tenant_id), backfill.position
    calendar = tasks.calendar(tx, backfill.tenant_id, backfill.task, graph)
    end = position if backfill.message else len(backfill.times)
    while position < end and in_flight < backfill.parallel:
        time = datetime.fromtimestamp(backfill.times[position], UTC)
        starts = to_start(tx, graph, backfill.tenant_id, backfill.task, time, backfill.rerun)
        if starts is None:
            break  # `advance_all` looks again.
        for task in starts:
            lifecycle.enqueue(ctx, tx, _run_for(backfill, task, time, calendar.date_of(time)))
        position, in_flight = position + 1, in_flight + bool(starts)
    if position != backfill.position:
        backfill = backfills.update(tx, backfill, ctx.now(), position=position)
    expects_more = (
        backfill.actor == audit_log.TEMPORAL and ctx.now() < backfill.updated_at + _TEMPORAL_PAUSE
    )
    return backfill if in_flight or position < end or expects_more else _finish(ctx, tx, backfill)


def advance_all(ctx: Context) -> None:
    """Periodic: move on the backfills that wait for someone else's run, or for Temporal."""
    with ctx.db.read() as tx:
        found = backfills.running(tx)
    for seen in found:
        with isolated(tenant_id=seen.tenant_id), ctx.db.write(seen.tenant_id) as tx:
            for backfill in backfills.running(tx, id=seen.id):
                advance(ctx, tx, backfill)


def to_start(
    tx: Transaction, graph: Graph, tenant_id: str, task: str, time: datetime, rerun: bool
) -> list[str] | None:
    """The tasks to start, so that this one runs for that time. None if others must end first."""
    if not rerun and pipelines.has_success(tx, tenant_id, task, time):
        return []
    found = pipelines.at_time(tx, tenant_id, graph.with_ancestors(task), time)
    return backfill_starts(graph, task, pipelines.latest_runs(tx, *found), rerun)


def adopt(ctx: Context, tx: Transaction, tenant_id: str, task: str, time: datetime) -> NewRun:
    """Add a due time that a Temporal backfill started to a Midwatch backfill, new if need be."""
    calendar = tasks.calendar(tx, tenant_id, task, Graph({}))  # Temporal knows only its schedule.
    day = calendar.date_of(time)
    whose = {"tenant_id": tenant_id, "task": task, "actor": audit_log.TEMPORAL}
    backfill = next(iter(backfills.running(tx, **whose)), None) or backfills.insert(
        tx, ctx.now(), **whose, first=day, last=day
    )
    backfills.update(
        tx,
        backfill,
        ctx.now(),
        first=min(backfill.first, day),
        last=max(backfill.last, day),
        times=[*backfill.times, int(time.timestamp())],
        position=backfill.position + 1,
    )
    return _run_for(backfill, task, time, day)


def view(tx: Transaction, backfill: Backfill) -> BackfillView:
    running = backfills.times_with(tx, backfill.id, OPEN)
    failed = backfills.times_with(tx, backfill.id, _UNSUCCESSFUL) - running
    on_the_way = tasks.graph(tx, backfill.tenant_id).with_ancestors(backfill.task)
    return {
        "id": backfill.id,
        "task": backfill.task,
        "first": backfill.first,
        "last": backfill.last,
        "status": backfill.status,
        "message": backfill.message,
        "total": len(backfill.times),
        "running": len(running),
        "succeeded": backfill.position - len(running) - len(failed),
        "failed": len(failed),
        "failed_followers": sorted(
            backfills.tasks_with(tx, backfill.id, _UNSUCCESSFUL) - on_the_way
        ),
        "created_at": format_time(backfill.created_at),
        "finished_at": None if backfill.is_running else format_time(backfill.updated_at),
    }


def _run_for(backfill: Backfill, task: str, time: datetime, day: str) -> NewRun:
    return NewRun(
        backfill.tenant_id,
        task,
        Trigger.BACKFILL,
        backfill.actor,
        params=backfill.params,
        logical_time=time,
        logical_date=day,
        waits_turn=True,
        backfill=backfill.id,
    )


def _finish(ctx: Context, tx: Transaction, backfill: Backfill) -> Backfill:
    status = BackfillStatus.STOPPED if backfill.message else BackfillStatus.FINISHED
    backfill = backfills.update(tx, backfill, ctx.now(), status=status)
    if backfill.times:
        text = summary(view(tx, backfill))
        detail = {"backfill": backfill.id, "task": backfill.task, "summary": text}
        audit_log.record(ctx, tx, backfill.tenant_id, audit_log.SYSTEM, "backfill.ended", detail)
        # It links to a run that failed, if there is one. That run's task names the channels.
        run = runs.find(tx, backfill=backfill.id, status=Status.FAILED)
        run = run or runs.find(tx, backfill=backfill.id)
        title = f"The backfill of {backfill.task} has {status}"
        outbox.enqueue(
            ctx, tx, backfill.tenant_id, kind="backfill", title=title, body=text, run=run
        )
    return backfill
