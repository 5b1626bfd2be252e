"""`settle`: ends an attempt, and with it the run unless another attempt is due."""

from contextlib import suppress

from midwatch.model.errors import MidwatchError, Unavailable
from midwatch.model.runs.activity_io import NextAction
from midwatch.model.runs.retries import PLATFORM_FAULTS, is_billable, retry_delay
from midwatch.model.runs.run import ACTIVE, OPEN, Attempt, Outcome, Reason, Status
from midwatch.model.units import format_duration, milliseconds
from midwatch.records import attempts, gates, runs, tasks, versions
from midwatch.records.database import Transaction
from midwatch.records.gates import Gate
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.runs import lifecycle
from midwatch.service.runs.finalize import close, ended
from midwatch.service.sync import results
from midwatch.service.sync.results import FileResults
from midwatch.service.workspaces.commit import Stale
from midwatch.service.workspaces.store import Store


def settle(ctx: Context, attempt: Attempt, outcome: Outcome) -> NextAction:
    """The workflow and the reaper both call this. Whichever is second finds it done."""
    while True:
        with suppress(Stale):
            return _try_to_settle(ctx, attempt, outcome)


def _try_to_settle(ctx: Context, attempt: Attempt, outcome: Outcome) -> NextAction:
    with ctx.db.read() as tx:
        run = runs.get(tx, attempt.run_id)
        if run.status not in OPEN:
            return ended(tx, run)
        deletions = gates.matching(tx, run_id=run.id, attempt=run.attempt, kind="bulk_delete")
        recorded = attempts.get(tx, attempt).outcome
    if run.status not in ACTIVE or run.attempt != attempt.number:
        return NextAction(run.id, f"Attempt {attempt.number} is over.", sleep_seconds=1)
    if run.paused_at and not run.stop:  # A paused run neither commits nor retries.
        return NextAction(run.id, f"Paused: `midwatch resume {run.id}` lets it go on.")

    if outcome.reason in PLATFORM_FAULTS and recorded and recorded.status is Status.FAILED:
        outcome = recorded  # The workflow saw a step fail, and the host knows why.
    outcome = run.stop or outcome
    if outcome.status is Status.SUCCEEDED and deletions:
        if deletions[0].decision is None:
            return NextAction(
                run.id, f"Waits at gate {deletions[0].id}: `midwatch gates` shows it."
            )
        outcome = _after_gate(run, outcome, deletions[0])

    with Store(ctx, run.tenant_id) as store:
        outcome, files = _prepare_files(store, run, outcome)
        with store.recording() as tx:
            current = runs.get(tx, run.id)
            if current.status not in ACTIVE or _commands(current) != _commands(run):
                raise Stale
            if files.pending:
                files.pending.record(tx)
            return _retry_or_close(ctx, tx, _end_attempt(ctx, tx, current, outcome), outcome, files)


def _after_gate(run: Run, outcome: Outcome, gate: Gate) -> Outcome:
    if gate.decision == "allow":
        return outcome
    message = (
        "Its deletions were denied, so the workspace is as it was; "
        f"`midwatch files pull DIR --run {run.id}` gives what it left."
    )
    return Outcome(Status.FAILED, Reason.GATE_DENIED, message, outcome.exit_code)


def _prepare_files(store: Store, run: Run, outcome: Outcome) -> tuple[Outcome, FileResults]:
    """A success waits for storage, and fails if that is damaged. Other outcomes do not need it."""
    if outcome.status is Status.SUCCEEDED:
        try:
            return outcome, results.to_keep(store, run)
        except Unavailable:
            raise
        except MidwatchError as error:
            outcome = Outcome(Status.FAILED, Reason.STORAGE, str(error), outcome.exit_code)
    return outcome, results.to_discard(store, run)


def _commands(run: Run) -> tuple[object, ...]:
    return run.attempt, run.stop, run.paused_at


def _end_attempt(ctx: Context, tx: Transaction, run: Run, outcome: Outcome) -> Run:
    now, row = ctx.now(), attempts.get(tx, run.current)
    # If the host did not see the job end, the bill stops when it last saw the job run.
    ended_at = row.ended_at or row.seen_at or now
    row = attempts.update(tx, run.current, outcome=outcome, revoked=True, ended_at=ended_at)
    for gate in gates.matching(tx, run_id=run.id, decision=None):
        gates.update(tx, gate.id, decision="void")
    if not is_billable(outcome):
        return run
    billed = min(row.worked(now), tasks.spec_of(tx, run).timeout)
    return runs.add(tx, run.id, sandbox_ms=milliseconds(billed))


def _retry_or_close(
    ctx: Context, tx: Transaction, run: Run, outcome: Outcome, files: FileResults
) -> NextAction:
    spec, tried = tasks.spec_of(tx, run), attempts.of_run(tx, run.id)
    delay = retry_delay(
        [row.outcome for row in tried if row.outcome],
        retries=spec.retries,
        at_most_once=spec.at_most_once,
        job_started=tried[-1].started_at is not None,
    )
    if delay is None or run.stop:
        made = versions.newest(tx, run_id=run.id)
        run = runs.add_warnings(tx, run, files.warnings)
        return ended(tx, close(ctx, tx, run, outcome, made.number if made else None, files.summary))

    runs.add_warnings(tx, run, [f"Attempt {run.attempt} failed: {outcome.message}"])
    lifecycle.requeue(ctx, tx, run)
    wait = format_duration(delay)
    detail = {"attempt": run.attempt, "reason": outcome.reason, "delay": wait}
    audit_log.record(ctx, tx, run.tenant_id, audit_log.SYSTEM, "run.retried", detail, run.id)
    summary = f"Attempt {run.attempt} failed, and the next is in {wait}: {outcome.message}"
    return NextAction(run.id, summary, sleep_seconds=delay.total_seconds())
