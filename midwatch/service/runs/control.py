"""Live control. Each order is written to the run's row, which host and gateway keep reading.

So an order needs no route to the right host, and outlives a restart of any process.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Conflict
from midwatch.model.network.lease import FRESHNESS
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
from midwatch.model.units import format_duration, milliseconds
from midwatch.records import attempts, gates, runs, tasks
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import scheduler
from midwatch.service.runs.finalize import close
from midwatch.service.runs.requests import get

TEMPORAL_ACTOR = "temporal"  # Whoever uses Temporal's UI, which does not tell us who that is.

_column = runs.runs.c


def cancel(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Record:
    with _changing(ctx, caller, tenant_name, run_id) as (tx, run):
        if run.status not in OPEN and run.status is not Status.CANCELLED:
            raise _over(run)
        stop(
            ctx,
            tx,
            run,
            caller.actor,
            Outcome(Status.CANCELLED, None, f"Cancelled by {caller.actor}."),
        )
    scheduler.follow_up(ctx)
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
            refresh_hold(ctx, tx, runs.update(tx, run.id, paused_at=None, wake_at=ctx.now()))
            audit_log.record(ctx, tx, run.tenant_id, caller.actor, "run.resumed", {}, run.id)
    scheduler.follow_up(ctx)
    return get(ctx, caller, tenant_name, run_id)


def restrict(
    ctx: Context, caller: Caller, tenant_name: str, run_id: str, more: Restriction
) -> Restriction:
    """Returns all that is now withdrawn, once no later request can use any of it."""
    with _changing(ctx, caller, tenant_name, run_id) as (tx, run):
        if run.status not in OPEN:
            raise _over(run)
        result = narrowed(tasks.spec_of(tx, run), run.restrictions, more)
        runs.update(tx, run.id, restrictions=run.restrictions | result)
        audit_log.record(ctx, tx, run.tenant_id, caller.actor, "run.restricted", more, run.id)
    time.sleep(FRESHNESS)
    return result


def hold(ctx: Context, attempt: Attempt, why: str) -> None:
    """Pause a run on the strength of its own `alarms`, and tell its owner."""
    with ctx.db.write(attempt.tenant_id) as tx:
        run = runs.fence(tx, attempt)
        if run.paused_at is None:
            _pause(ctx, tx, run, audit_log.SYSTEM, {"why": why})
            body = (
                f"{why}\nGo on with `midwatch resume {run.id}`, "
                f"or end it with `midwatch cancel {run.id}`."
            )
            outbox.post(
                ctx,
                tx,
                run.tenant_id,
                kind="paused",
                title=f"{run.task} was paused",
                body=body,
                run=run,
            )


def stop(ctx: Context, tx: Transaction, run: Run, actor: str, outcome: Outcome) -> Run:
    """End a waiting run here and now, or tell an active one to end. Then `slots.follow_up`."""
    if run.status not in OPEN or run.stop:
        return run
    audit_log.record(
        ctx, tx, run.tenant_id, actor, "run.stopped", {"reason": outcome.reason}, run.id
    )
    run = runs.update(tx, run.id, stop=outcome, wake_at=ctx.now())
    return close(ctx, tx, run, outcome) if run.status is Status.QUEUED else run


def stop_runs(
    ctx: Context, tx: Transaction, tenant_id: str, actor: str, outcome: Outcome, **equal: Any
) -> None:
    for run in runs.open_of(tx, tenant_id, **equal):
        stop(ctx, tx, run, actor, outcome)


def stop_all(ctx: Context, tenant: Tenant, actor: str, message: str) -> None:
    with ctx.db.write(tenant.id) as tx:
        stop_runs(ctx, tx, tenant.id, actor, Outcome(Status.CANCELLED, Reason.REVOKED, message))
    scheduler.follow_up(ctx)


def end_long_pauses(ctx: Context) -> None:
    with ctx.db.read() as tx:
        paused = runs.where(tx, _column.status == Status.PAUSED)
        limits = [tasks.spec_of(tx, run).gate_timeout for run in paused]
    for seen, limit in zip(paused, limits, strict=True):
        if seen.paused_at and seen.paused_at + limit <= ctx.now():
            message = f"Nobody resumed it within the `gate_timeout` of {format_duration(limit)}."
            with ctx.db.write(seen.tenant_id) as tx:
                if (run := runs.get(tx, seen.id)).paused_at == seen.paused_at:
                    stop(
                        ctx,
                        tx,
                        run,
                        audit_log.SYSTEM,
                        Outcome(Status.FAILED, Reason.GATE_DENIED, message),
                    )


def refresh_hold(ctx: Context, tx: Transaction, run: Run) -> None:
    """Derive an active run's status from its pause and its gates, and stop or start its clock."""
    waits = gates.matching(tx, run_id=run.id, decision=None)
    status = Status.PAUSED if run.paused_at else Status.WAITING if waits else Status.RUNNING
    runs.update(tx, run.id, status=status)
    now, row = ctx.now(), attempts.get(tx, run.current)
    if status is not Status.RUNNING:
        attempts.update(tx, run.current, held_since=row.held_since or now)
    elif row.held_since:
        # Only what falls within the job's own time is taken off it.
        began, end = max(row.held_since, row.started_at or now), row.ended_at or now
        held_ms = row.held_ms + max(0, milliseconds(end - began))
        attempts.update(tx, run.current, held_since=None, held_ms=held_ms)


def _pause(ctx: Context, tx: Transaction, run: Run, actor: str, detail: dict[str, str]) -> None:
    if run.paused_at is None:
        refresh_hold(ctx, tx, runs.update(tx, run.id, paused_at=ctx.now()))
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
