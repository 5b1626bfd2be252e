"""Live control. Each command is written to the run's row, which its host and gateway poll.

So a command needs no route to the right host, and survives a restart of any process.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict, Unavailable
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.runs.restriction import narrowed
from midwatch.model.runs.run import (
    ACTIVE,
    OPEN,
    Attempt,
    Outcome,
    Reason,
    Record,
    Restriction,
    Status,
)
from midwatch.model.units import format_duration
from midwatch.records import runs, tasks
from midwatch.records.database import Transaction, after_commit
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated
from midwatch.service.batches import batches
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import lifecycle, workflow_outbox
from midwatch.service.runs.finalize import close
from midwatch.service.runs.requests import get

_CLOSE_BATCH = 25


def cancel(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Record:
    with _changing(ctx, caller, tenant_name, run_id) as (tx, run):
        if run.status not in OPEN and run.status is not Status.CANCELLED:
            raise _over(run)
        cancelled = Outcome(Status.CANCELLED, None, f"Cancelled by {caller.actor}.")
        stop(ctx, tx, run, caller.actor, cancelled)
    return get(ctx, caller, tenant_name, run_id)


def pause(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Record:
    with _changing(ctx, caller, tenant_name, run_id) as (tx, run):
        if run.status is Status.QUEUED:
            raise Conflict(f"Run {run.id} has no sandbox to pause yet; wait, or cancel it.")
        if run.status not in ACTIVE:
            raise _over(run)
        _pause(ctx, tx, run, caller.actor, {})
    time.sleep(FRESHNESS)
    return get(ctx, caller, tenant_name, run_id)


def resume(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Record:
    with _changing(ctx, caller, tenant_name, run_id) as (tx, run):
        if run.status not in OPEN:
            raise _over(run)
        if run.paused_at:
            lifecycle.resume(ctx, tx, run)
            audit_log.record(ctx, tx, run.tenant_id, caller.actor, "run.resumed", {}, run.id)
    return get(ctx, caller, tenant_name, run_id)


def restrict(
    ctx: Context, caller: Caller, tenant_name: str, run_id: str, more: Restriction
) -> Restriction:
    """Returns all the run's restrictions, after the gateway has begun to enforce them."""
    with _changing(ctx, caller, tenant_name, run_id) as (tx, run):
        if run.status not in OPEN:
            raise _over(run)
        result = narrowed(tasks.spec_of(tx, run), run.restrictions, more)
        lifecycle.restrict(tx, run, result)
        audit_log.record(ctx, tx, run.tenant_id, caller.actor, "run.restricted", more, run.id)
    time.sleep(FRESHNESS)
    return result


def pause_for_alarm(ctx: Context, attempt: Attempt, why: str) -> None:
    """Pause a run because one of its task's `alarms` went off, and notify its owner."""
    with ctx.db.write(attempt.tenant_id) as tx:
        run = runs.fence(tx, attempt)
        if run.paused_at is None:
            _pause(ctx, tx, run, audit_log.SYSTEM, {"why": why})
            body = (
                f"{why}\nGo on with `midwatch resume {run.id}`, "
                f"or end it with `midwatch cancel {run.id}`."
            )
            outbox.enqueue(
                ctx,
                tx,
                run.tenant_id,
                kind="paused",
                title=f"{run.task} was paused",
                body=body,
                run=run,
            )


def stop(ctx: Context, tx: Transaction, run: Run, actor: str, outcome: Outcome) -> Run:
    """Close a queued run at once, or ask an active one to stop."""
    if run.status not in OPEN or run.stop:
        return close_stopped(ctx, tx, run, actor)
    _audit_stop(ctx, tx, run, actor, outcome)
    run = lifecycle.request_stop(ctx, tx, run, outcome)
    return close(ctx, tx, run, outcome) if run.status is Status.QUEUED else run


def stop_runs(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    actor: str,
    outcome: Outcome,
    task: str | None = None,
) -> None:
    """Stop the runs of one task, or all. Thousands may be queued, so those close in batches."""
    queued = lifecycle.request_stop_of_queued(ctx, tx, tenant_id, task, outcome)
    for run in runs.active_of(tx, tenant_id):
        if task in (None, run.task):
            stop(ctx, tx, run, actor, outcome)
    after_commit(tx, _close_all, ctx, tenant_id, tuple(queued), actor)


def close_stopped(ctx: Context, tx: Transaction, run: Run, actor: str) -> Run:
    """Close the run if `stop_runs` has marked it and it is still queued."""
    if run.status is not Status.QUEUED or run.stop is None:
        return run
    _audit_stop(ctx, tx, run, actor, run.stop)
    return close(ctx, tx, run, run.stop)


def _close_all(ctx: Context, tenant_id: str, run_ids: tuple[str, ...], actor: str) -> None:
    temporal_is_up = True
    for batch in batches(run_ids, _CLOSE_BATCH):
        with ctx.db.write(tenant_id) as tx:
            for run_id in batch:
                close_stopped(ctx, tx, runs.get(tx, run_id), actor)
        try:
            for run_id in batch if temporal_is_up else ():
                workflow_outbox.send(ctx, run_id)
        except Unavailable:
            temporal_is_up = False  # The signals stay in the outbox.


def _audit_stop(ctx: Context, tx: Transaction, run: Run, actor: str, outcome: Outcome) -> None:
    detail = {"reason": outcome.reason}
    audit_log.record(ctx, tx, run.tenant_id, actor, "run.stopped", detail, run.id)


def end_long_pauses(ctx: Context) -> None:
    """Periodic: stop each run that has been paused for longer than its `gate_timeout`."""
    with ctx.db.read() as tx:
        paused = runs.matching(tx, status=Status.PAUSED)
    for seen in paused:
        with isolated(run_id=seen.id):
            _stop_if_overdue(ctx, seen)


def _stop_if_overdue(ctx: Context, seen: Run) -> None:
    with ctx.db.read() as tx:
        limit = tasks.spec_of(tx, seen).gate_timeout
    if seen.paused_at and seen.paused_at + limit <= ctx.now():
        message = f"Nobody resumed it within the `gate_timeout` of {format_duration(limit)}."
        expired = Outcome(Status.FAILED, Reason.GATE_DENIED, message)
        with ctx.db.write(seen.tenant_id) as tx:
            if (run := runs.get(tx, seen.id)).paused_at == seen.paused_at:
                stop(ctx, tx, run, audit_log.SYSTEM, expired)


def _pause(ctx: Context, tx: Transaction, run: Run, actor: str, detail: dict[str, str]) -> None:
    if run.paused_at is None:
        lifecycle.pause(ctx, tx, run)
        audit_log.record(ctx, tx, run.tenant_id, actor, "run.paused", detail, run.id)


@contextmanager
def _changing(
    ctx: Context, caller: Caller, tenant_name: str, run_id: str
) -> Iterator[tuple[Transaction, Run]]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    with ctx.db.write(tenant.id) as tx:
        yield tx, runs.named(tx, tenant.id, run_id)


def _over(run: Run) -> Conflict:
    return Conflict(
        f"Run {run.id} is already over ({run.status}); `midwatch show {run.id}` has its record."
    )
