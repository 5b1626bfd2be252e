"""The end of a run. Every way to end one comes through `close`, once."""

from typing import Any

from midwatch.model.runs.retries import is_billable
from midwatch.model.runs.run import Outcome, Reason, Status, Trigger
from midwatch.records import attempts, runs, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.billing import ledger
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs.requests import enqueue


def close(ctx: Context, tx: Transaction, run: Run, outcome: Outcome, **columns: Any) -> Run:
    """Write record, bill and notices, and free the slot. Then call `slots.follow_up`."""
    run = _finish(ctx, tx, run, outcome, **columns)
    if run.status is Status.SUCCEEDED:
        _start_followers(ctx, tx, run)
    elif run.reason not in (Reason.OVERLAP, Reason.REPLACED):  # Another run stands in for these.
        _skip_followers(ctx, tx, run)
    return run


def _finish(ctx: Context, tx: Transaction, run: Run, outcome: Outcome, **columns: Any) -> Run:
    now = ctx.now()
    run = runs.update(
        tx,
        run.id,
        status=outcome.status,
        reason=outcome.reason,
        message=outcome.message,
        exit_code=outcome.exit_code,
        finished_at=now,
        wants_slot=False,
        paused_at=None,
        **columns,
    )
    if run.admitted_at:
        tried = attempts.of_run(tx, run.id)
        counted = any(row.started_at and row.outcome and is_billable(row.outcome) for row in tried)
        ledger.bill(ctx, tx, tenants.get(tx, run.tenant_id), run, counted)
        _let_others_move_up(tx, run)
        if (task := tasks.find(tx, run.tenant_id, run.task)) and task.one_off:
            tasks.withdraw_approval(tx, task)
    detail = {k: getattr(run, k) for k in ("task", "status", "reason", "exit_code", "version")}
    audit_log.record(ctx, tx, run.tenant_id, audit_log.SYSTEM, "run.ended", detail, run.id)
    outbox.run_ended(ctx, tx, run)
    return run


def _let_others_move_up(tx: Transaction, run: Run) -> None:
    for waiting in runs.where(tx, runs.runs.c.behind == run.id):
        # Only runs that wait for none themselves, or two could come to wait for each other.
        ahead = [other.id for other in runs.admitted_of_task(tx, waiting) if other.behind is None]
        runs.update(tx, waiting.id, behind=next(iter(ahead), None))


def _start_followers(ctx: Context, tx: Transaction, run: Run) -> None:
    for task in tasks.following(tx, run.tenant_id, run.task):
        follower = _follower(ctx, tx, run, task.name, wake_at=ctx.now())
        if follower.workspace == run.workspace:
            runs.update(tx, follower.id, base_version=run.version)


def _skip_followers(ctx: Context, tx: Transaction, first: Run) -> None:
    unsuccessful = [first]
    for run in unsuccessful:
        message = f"It runs after {run.task}, whose run {run.id} did not succeed."
        for task in tasks.following(tx, run.tenant_id, run.task):
            if task.name != first.task:  # Tasks that are not all approved yet can form a circle.
                follower = _follower(ctx, tx, run, task.name, workflow_id=None, wake_at=None)
                skipped = Outcome(Status.SKIPPED, Reason.UPSTREAM, message)
                unsuccessful.append(_finish(ctx, tx, follower, skipped))


def _follower(ctx: Context, tx: Transaction, run: Run, task: str, **columns: Any) -> Run:
    return enqueue(ctx, tx, run.tenant_id, task, Trigger.AFTER, f"run {run.id}", **columns)
