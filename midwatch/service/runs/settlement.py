"""`settle`: ends an attempt, and with it the run unless another attempt is due."""

from functools import partial

from midwatch.model.errors import Fenced, MidwatchError, Unavailable
from midwatch.model.runs.activity_io import NextAction
from midwatch.model.runs.retries import is_billable, retry_delay
from midwatch.model.runs.run import ACTIVE, OPEN, Attempt, Outcome, Reason, Status
from midwatch.model.units import format_duration, milliseconds
from midwatch.records import attempts, gates, runs, tasks
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.runs import scheduler
from midwatch.service.runs.finalize import close
from midwatch.service.runs.ownership import ended
from midwatch.service.sync import transfer


class _Overtaken(Exception):
    """The run changed between the first look at it and the transaction that would end it."""


def settle(ctx: Context, attempt: Attempt, outcome: Outcome) -> NextAction:
    """The workflow and the reaper both call this. Whoever is second finds it done."""
    while True:
        try:
            verdict = _settle(ctx, attempt, outcome)
        except _Overtaken:
            continue
        scheduler.follow_up(ctx)
        return verdict


def _settle(ctx: Context, attempt: Attempt, outcome: Outcome) -> NextAction:
    with ctx.db.read() as tx:
        run = runs.get(tx, attempt.run_id)
        if run.status not in OPEN:
            return ended(tx, run)
        if run.status not in ACTIVE or run.attempt != attempt.number:
            return NextAction(run.id, f"Attempt {attempt.number} is over.", sleep_seconds=1)
        held = gates.matching(tx, run_id=run.id, attempt=run.attempt, kind="bulk_delete")

    if run.paused_at and not run.stop:  # Neither a commit nor a new attempt may slip past a pause.
        return NextAction(run.id, f"Paused: `midwatch resume {run.id}` lets it go on.")
    outcome = run.stop or outcome
    if outcome.status is Status.SUCCEEDED and held and held[0].decision != "allow":
        if held[0].decision is None:
            return NextAction(run.id, f"Waits at gate {held[0].id}: `midwatch gates` shows it.")
        message = (
            "Its deletions were denied, so the workspace is as it was; "
            f"`midwatch files pull DIR --run {run.id}` gives what it left."
        )
        outcome = Outcome(Status.FAILED, Reason.GATE_DENIED, message, outcome.exit_code)

    try:
        return _commit(ctx, run, outcome)
    except (Fenced, Unavailable):
        raise
    except MidwatchError as error:
        if outcome.status is not Status.SUCCEEDED:
            raise
        return _commit(
            ctx, run, Outcome(Status.FAILED, Reason.STORAGE, str(error), outcome.exit_code)
        )


def _commit(ctx: Context, run: Run, outcome: Outcome) -> NextAction:
    finish = partial(_finish, ctx, run, outcome)
    return transfer.commit(ctx, run, keep=outcome.status is Status.SUCCEEDED, finish=finish)


def _finish(
    ctx: Context, seen: Run, outcome: Outcome, tx: Transaction, files: transfer.Committed
) -> NextAction:
    run = runs.get(tx, seen.id)
    if run.status not in ACTIVE or _orders(run) != _orders(seen):
        raise _Overtaken
    spec = tasks.spec_of(tx, run)
    now, row = ctx.now(), attempts.get(tx, run.current)
    # A job that nobody saw end is billed only for as long as it was seen.
    row = attempts.update(
        tx, run.current, outcome=outcome, revoked=True, ended_at=row.ended_at or row.seen_at or now
    )
    if is_billable(outcome):
        run = runs.add(tx, run.id, sandbox_ms=milliseconds(min(row.worked(now), spec.timeout)))
    for gate in gates.matching(tx, run_id=run.id, decision=None):
        gates.update(tx, gate.id, decision="void")

    delay = retry_delay(
        [tried.outcome for tried in attempts.of_run(tx, run.id) if tried.outcome],
        retries=spec.retries,
        at_most_once=spec.at_most_once,
        job_started=row.started_at is not None,
    )
    if delay is None:
        warnings = [*run.warnings, *files.warnings]
        return ended(
            tx,
            close(
                ctx, tx, run, outcome, version=files.version, files=files.files, warnings=warnings
            ),
        )

    summary = (
        f"Attempt {run.attempt} failed, and the next is in {format_duration(delay)}: "
        f"{outcome.message}"
    )
    runs.update(
        tx,
        run.id,
        status=Status.QUEUED,
        wants_slot=False,
        host_id=None,
        base_version=None,
        warnings=[*run.warnings, f"Attempt {run.attempt} failed: {outcome.message}"],
    )
    detail = {"attempt": run.attempt, "reason": outcome.reason, "delay": format_duration(delay)}
    audit_log.record(ctx, tx, run.tenant_id, audit_log.SYSTEM, "run.retried", detail, run.id)
    return NextAction(run.id, summary, sleep_seconds=delay.total_seconds())


def _orders(run: Run) -> tuple[object, ...]:
    return run.attempt, run.stop, run.paused_at
