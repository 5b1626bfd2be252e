"""Ending a run: its record, its bill, its notifications and its followers, in one transaction."""

from midwatch.model.runs.activity_io import NextAction
from midwatch.model.runs.retries import is_billable
from midwatch.model.runs.run import Outcome, RunFiles
from midwatch.records import attempts, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.billing import ledger
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import backfill_progress, followers, lifecycle
from midwatch.service.runs.lifecycle import NewRun
from midwatch.service.runs.requests import record


def close(
    ctx: Context,
    tx: Transaction,
    run: Run,
    outcome: Outcome,
    version: int | None = None,
    files: RunFiles | None = None,
) -> Run:
    """Every run ends here, exactly once. This needs only the database."""

    def skip(follower: NewRun, why: Outcome) -> Run:
        return _report(ctx, tx, lifecycle.finish(ctx, tx, lifecycle.create(ctx, tx, follower), why))

    run = _report(ctx, tx, lifecycle.finish(ctx, tx, run, outcome, version, files))
    if run.is_try:
        return run
    for follower in followers.to_start(tx, run, skip):
        lifecycle.enqueue(ctx, tx, follower)
    if run.backfill:
        backfill_progress.run_ended(ctx, tx, run)
    return run


def ended(tx: Transaction, run: Run) -> NextAction:
    """What the workflow of a closed run is told."""
    made = f"It made version {run.version} of {run.workspace}." if run.version else None
    return NextAction(
        run.id, run.message or made or "It changed no file.", record=dict(record(tx, run))
    )


def _report(ctx: Context, tx: Transaction, run: Run) -> Run:
    if run.admitted_at:
        tried = attempts.of_run(tx, run.id)
        counted = any(row.started_at and row.outcome and is_billable(row.outcome) for row in tried)
        ledger.bill(ctx, tx, tenants.get(tx, run.tenant_id), run, counted)
        if (task := tasks.find(tx, run.tenant_id, run.task)) and task.one_off:
            tasks.withdraw_approval(tx, task)
    detail = {k: getattr(run, k) for k in ("task", "status", "reason", "exit_code", "version")}
    audit_log.record(ctx, tx, run.tenant_id, audit_log.SYSTEM, "run.ended", detail, run.id)
    outbox.run_ended(ctx, tx, run)
    return run
