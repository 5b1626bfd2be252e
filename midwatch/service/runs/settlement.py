"""`settle`: ends an attempt, and with it the run unless another attempt is due."""

from contextlib import suppress
from dataclasses import dataclass

from midwatch.model.errors import Fenced, MidwatchError, Unavailable
from midwatch.model.runs import expectations
from midwatch.model.runs.activity_io import NextAction
from midwatch.model.runs.retries import PLATFORM_FAULTS, is_billable, retry_delay
from midwatch.model.runs.run import ACTIVE, OPEN, Attempt, Outcome, Reason, Status
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_duration, milliseconds
from midwatch.records import attempts, gates, runs, tasks, versions
from midwatch.records.database import Transaction
from midwatch.records.gates import Gate
from midwatch.records.runs import Run
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.results import planning
from midwatch.service.results.products import Products
from midwatch.service.runs import lifecycle
from midwatch.service.runs.finalize import close, ended
from midwatch.service.runs.gates import TIMEOUT, ask
from midwatch.service.sync import results
from midwatch.service.sync.results import FileResults
from midwatch.service.workspaces.commit import Stale
from midwatch.service.workspaces.store import Store


@dataclass(frozen=True)
class _Ending:
    """All that is prepared before the transaction."""

    outcome: Outcome
    files: FileResults
    delivery: planning.Plan | None = None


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
        spec, recorded = tasks.spec_of(tx, run), attempts.get(tx, attempt).outcome
    if run.status not in ACTIVE or run.attempt != attempt.number:
        return NextAction(run.id, f"Attempt {attempt.number} is over.", sleep_seconds=1)
    if run.paused_at and not run.stop:  # A paused run neither commits nor retries.
        return NextAction(run.id, f"Paused: `midwatch resume {run.id}` lets it go on.")

    if outcome.reason in PLATFORM_FAULTS and recorded and recorded.status is Status.FAILED:
        outcome = recorded  # The workflow saw a step fail, and the host knows why.
    outcome = run.stop or expectations.skipped_if_asked(spec, outcome)

    with Store(ctx, run.tenant_id) as store:
        ending = _prepare(Products(store, run), spec, outcome)
        if isinstance(ending, Gate):
            return NextAction(run.id, f"Waits at gate {ending.id}: `midwatch gates` shows it.")
        pending = ending.files.pending
        with store.recording() if pending else ctx.db.write(run.tenant_id) as tx:
            current = runs.get(tx, run.id)
            if current.status not in ACTIVE or _commands(current) != _commands(run):
                raise Stale
            if pending:
                pending.record(tx)
            return _retry_or_close(ctx, tx, _end_attempt(ctx, tx, current, ending.outcome), ending)


def _prepare(products: Products, spec: TaskSpec, outcome: Outcome) -> _Ending | Gate:
    """A success waits for storage, and fails if that is damaged. Other outcomes do not need it."""
    store, run = products.store, products.run
    if outcome.status is Status.SUCCEEDED:
        try:
            if unmet := products.unmet(spec.expect):
                outcome = expectations.failed(unmet)
            elif (gate := _gate_in_the_way(products, spec)) is None:
                return _Ending(outcome, results.to_keep(store, run), planning.plan(products, spec))
            elif gate.decision is None:
                return gate
            else:
                outcome = _denied(run, gate)
        except Fenced:
            raise Stale from None
        except Unavailable:
            raise
        except MidwatchError as error:
            outcome = Outcome(Status.FAILED, Reason.STORAGE, str(error), outcome.exit_code)
    return _Ending(outcome, results.to_discard(store, run))


def _gate_in_the_way(products: Products, spec: TaskSpec) -> Gate | None:
    """The first gate before the commit that has not been allowed."""
    ctx, run = products.store.ctx, products.run
    with ctx.db.read() as tx:
        asked = gates.matching(tx, run_id=run.id, attempt=run.attempt, kind="bulk_delete")
    if asked and asked[0].decision != "allow":
        return asked[0]
    if spec.gates.commit == "allow" or products.summary is None:
        return None
    detail = f"{products.summary} in the workspace {run.workspace}"
    gate = ask(ctx, run.current, "commit", detail, key="commit")
    return None if gate.decision == "allow" else gate


def _denied(run: Run, gate: Gate) -> Outcome:
    what = "changes" if gate.kind == "commit" else "deletions"
    how = "were not allowed in time" if gate.decided_by == TIMEOUT else "were denied"
    message = (
        f"Its {what} {how}, so the workspace is as it was; "
        f"`midwatch files pull DIR --run {run.id}` gives what it left."
    )
    return Outcome(Status.FAILED, Reason.GATE_DENIED, message, 0)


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


def _retry_or_close(ctx: Context, tx: Transaction, run: Run, ending: _Ending) -> NextAction:
    outcome, files = ending.outcome, ending.files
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
        if ending.delivery and not run.backfill:  # A backfill sends one summary.
            run = planning.enqueue(ctx, tx, run, ending.delivery)
        return ended(tx, close(ctx, tx, run, outcome, made.number if made else None, files.summary))

    runs.add_warnings(tx, run, [f"Attempt {run.attempt} failed: {outcome.message}"])
    lifecycle.requeue(ctx, tx, run)
    wait = format_duration(delay)
    detail = {"attempt": run.attempt, "reason": outcome.reason, "delay": wait}
    audit_log.record(ctx, tx, run.tenant_id, audit_log.SYSTEM, "run.retried", detail, run.id)
    summary = f"Attempt {run.attempt} failed, and the next is in {wait}: {outcome.message}"
    return NextAction(run.id, summary, sleep_seconds=delay.total_seconds())
