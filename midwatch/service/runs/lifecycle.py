"""A run's state machine. No other module changes a run's status or flags.

Each transition works in its caller's write transaction, and registers there what has to follow the
commit: a signal to the run's workflow, or giving a free slot to a waiting run.
"""

from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any

from midwatch.model.runs.environment import date_in
from midwatch.model.runs.placement import Waiter
from midwatch.model.runs.run import (
    ACTIVE,
    Outcome,
    Restriction,
    RunFiles,
    Status,
    Trigger,
)
from midwatch.model.runs.tries import TryOptions
from midwatch.model.task import TaskSpec
from midwatch.model.units import milliseconds
from midwatch.records import attempts, gates, pipelines, queue, runs, tasks, tenants
from midwatch.records.database import Transaction, after_commit
from midwatch.records.runs import Run
from midwatch.records.tasks import Task
from midwatch.service.context import Context
from midwatch.service.runs import scheduler, workflow_outbox
from midwatch.service.runs.ownership import Workflow

_ABORTED = frozenset({Status.FAILED, Status.CANCELLED, Status.REFUSED})

# The statuses that may follow each status. One that is not a key here is final.
TRANSITIONS = {
    Status.QUEUED: _ABORTED | {Status.RUNNING, Status.SKIPPED},
    Status.RUNNING: _ABORTED | ACTIVE | {Status.QUEUED, Status.SUCCEEDED, Status.SKIPPED},
    Status.WAITING: _ABORTED | ACTIVE | {Status.QUEUED, Status.SUCCEEDED, Status.SKIPPED},
    Status.PAUSED: _ABORTED | ACTIVE,
}

_START_TIMEOUT = timedelta(seconds=5)  # After this, a periodic job starts the workflow again.
_CLOSE_TIMEOUT = timedelta(minutes=2)
_SLOTS_SCOPE = "slots"


class IllegalTransition(AssertionError):
    """A bug in the caller. Raising it rolls the transaction back."""


@dataclass(frozen=True)
class NewRun:
    tenant_id: str
    task: str
    trigger: Trigger
    actor: str
    params: dict[str, str] = field(default_factory=dict)
    request_key: str | None = None
    due_at: datetime | None = None
    scheduled_for: datetime | None = None
    queued_at: datetime | None = None  # The default is now.
    base_version: int | None = None
    digest: str | None = None  # Only a try names its revision.
    try_options: TryOptions | None = None
    pipeline: str | None = None  # The default is that of its logical time, or else a new one.
    logical_time: datetime | None = None  # The default is `scheduled_for`.
    logical_date: str | None = None  # The default is that time's date in the task's zone.
    waits_turn: bool = False
    backfill: str | None = None
    has_event: bool = False
    causes: list[str] | None = None


def create(ctx: Context, tx: Transaction, new: NewRun, workflow: Workflow | None = None) -> Run:
    """Add a queued run, and start no workflow. Without `workflow`, the caller must close it."""
    if workflow is None:
        return _insert(ctx, tx, new, runs.new_id())
    return _insert(
        ctx, tx, new, runs.new_id(), workflow_id=workflow.id, workflow_run_id=workflow.run_id
    )


def enqueue(ctx: Context, tx: Transaction, new: NewRun) -> Run:
    """Add a queued run, and start a workflow for it."""
    run_id = runs.new_id()
    workflow_id = _workflow_id(tx, new.tenant_id, new.task, run_id)
    after_commit(tx, workflow_outbox.start, ctx, run_id)
    return _insert(
        ctx, tx, new, run_id, workflow_id=workflow_id, wake_at=ctx.now() + _START_TIMEOUT
    )


def replace_workflow(ctx: Context, tx: Transaction, run: Run) -> None:
    """Temporal does not have the run's workflow, so the outbox is to start another.

    An id that a schedule or a user chose may be in use again, so the new one is the run's own.
    The run asks for no slot until that workflow is there to use it.
    """
    runs.update(
        tx,
        run.id,
        workflow_id=_workflow_id(tx, run.tenant_id, run.task, run.id),
        workflow_run_id=None,
        wants_slot=False,
        wake_at=ctx.now(),
    )


def bind(tx: Transaction, run: Run, workflow: Workflow) -> Run:
    """Record the workflow execution that first calls `admit`. No other may act for the run."""
    return runs.update(tx, run.id, workflow_run_id=workflow.run_id, wake_at=None)


def admit(tx: Transaction, run: Run, admitted_at: datetime, tier: str) -> Run:
    """From here on, the run counts against the tier's monthly quota."""
    return runs.update(tx, run.id, admitted_at=admitted_at, tier=tier)


def wait_behind(tx: Transaction, run: Run, ahead: Run) -> Run:
    # It starts from the files that the other run leaves, which are newer than its base version.
    return runs.update(tx, run.id, behind=ahead.id, base_version=None)


def request_slot(
    ctx: Context, tx: Transaction, run: Run, task: Task, spec: TaskSpec, build_id: str | None = None
) -> Run:
    """Set the run to the task's approved revision, and queue it if it has no slot for that yet.

    With `build_id`, it asks for no slot until that build of its dependencies has woken it.
    """
    if run.status in ACTIVE and (build_id or (run.image, run.memory) != (spec.image, spec.memory)):
        # That revision was approved after the run was placed, so the slot may not suit it.
        if run.paused_at or run.stop:
            return run  # It cannot leave its slot, so it keeps the revision that fits there.
        run = requeue(ctx, tx, run)
    after_commit(tx, fill_slots, ctx, run.id)
    return runs.update(
        tx,
        run.id,
        wants_slot=run.status is Status.QUEUED and not build_id,
        awaited_build=build_id,
        digest=task.approved_digest,
        pending_digest=task.pending_digest,
        workspace=spec.workspace,
        image=spec.image,
        memory=spec.memory,
        base_version=run.base_version if run.workspace == spec.workspace else None,
    )


def await_build(tx: Transaction, run: Run, build_id: str) -> None:
    """This attempt cannot start, and the next one is to wait for that build."""
    runs.update(tx, run.id, awaited_build=build_id)


def resize_queued(ctx: Context, tx: Transaction, task: Task, spec: TaskSpec) -> None:
    """A revision was approved, so the task's queued runs now need its image and memory."""
    runs.resize_queued(tx, task.tenant_id, task.name, spec.image, spec.memory, ctx.now())
    after_commit(tx, fill_slots, ctx)


def fill_slots(ctx: Context, caller_run_id: str | None = None) -> None:
    """Start an attempt of each queued run that fits. The caller's own run needs no signal."""
    started = []
    while scheduler.can_place(ctx):
        # One run per transaction: with two rows locked, this could deadlock with their tenant's.
        with ctx.db.write(_SLOTS_SCOPE) as tx:
            if chosen := scheduler.next_placement(ctx, tx):
                waiter, host_id = chosen
                _start_attempt(ctx, tx, waiter, host_id, signal=waiter.run_id != caller_run_id)
                started.append(waiter.run_id)
    for run_id in started:
        if run_id != caller_run_id:
            workflow_outbox.send(ctx, run_id)


def sandbox_started(
    ctx: Context,
    tx: Transaction,
    run: Run,
    sandbox: str,
    image_id: str,
    environment: str | None = None,
) -> None:
    attempts.update(tx, run.current, sandbox_id=sandbox)
    runs.update(tx, run.id, image_id=image_id, dependencies_digest=environment, wake_at=None)
    after_commit(tx, fill_slots, ctx)  # The host can start another sandbox now.


def job_started(tx: Transaction, run: Run, now: datetime) -> None:
    attempts.update(tx, run.current, started_at=now, seen_at=now)
    if run.started_at is None:
        runs.update(tx, run.id, started_at=now)


def pause(ctx: Context, tx: Transaction, run: Run) -> None:
    update_hold(ctx, tx, runs.update(tx, run.id, paused_at=ctx.now()))


def resume(ctx: Context, tx: Transaction, run: Run) -> None:
    update_hold(ctx, tx, runs.update(tx, run.id, paused_at=None))
    wake(ctx, tx, run)


def update_hold(ctx: Context, tx: Transaction, run: Run) -> None:
    """Derive an active run's status from its pause and its gates, and stop or start its clock."""
    at_gate = gates.matching(tx, run_id=run.id, decision=None)
    status = Status.PAUSED if run.paused_at else Status.WAITING if at_gate else Status.RUNNING
    _move(tx, run, status)
    now, row = ctx.now(), attempts.get(tx, run.current)
    if status is not Status.RUNNING:
        attempts.update(tx, run.current, held_since=row.held_since or now)
    elif row.held_since:
        # Only the part of the hold between the job's start and its end is subtracted.
        began, end = max(row.held_since, row.started_at or now), row.ended_at or now
        held_ms = row.held_ms + max(0, milliseconds(end - began))
        attempts.update(tx, run.current, held_since=None, held_ms=held_ms)


def release_slot(ctx: Context, tx: Transaction, run: Run) -> Run:
    """The run stays active, but its sandbox is gone and its changes wait at the `commit` gate."""
    after_commit(tx, fill_slots, ctx)
    return runs.update(tx, run.id, host_id=None)


def restrict(tx: Transaction, run: Run, restriction: Restriction) -> None:
    runs.update(tx, run.id, restrictions=run.restrictions | restriction)


def request_stop(ctx: Context, tx: Transaction, run: Run, outcome: Outcome) -> Run:
    """The run's host sees this flag and ends the job. The run then settles with this outcome."""
    return wake(ctx, tx, runs.update(tx, run.id, stop=outcome))


def request_stop_of_queued(
    ctx: Context, tx: Transaction, tenant_id: str, task: str | None, outcome: Outcome
) -> list[str]:
    """None of these runs will start. If the caller does not close them, their workflows do."""
    wake_at = ctx.now() + _CLOSE_TIMEOUT
    return runs.update_queued(tx, tenant_id, task, stop=outcome, wants_slot=False, wake_at=wake_at)


def wake(ctx: Context, tx: Transaction, run: Run) -> Run:
    """Signal the run's workflow, so that it calls `admit` or `settle` again if it is waiting."""
    after_commit(tx, workflow_outbox.send, ctx, run.id)
    return runs.update(tx, run.id, wake_at=ctx.now())


def requeue(ctx: Context, tx: Transaction, run: Run) -> Run:
    """Free the slot. The run asks for another at its next `admit`."""
    after_commit(tx, fill_slots, ctx)
    return _move(tx, run, Status.QUEUED, wants_slot=False, host_id=None, base_version=None)


def finish(
    ctx: Context,
    tx: Transaction,
    run: Run,
    outcome: Outcome,
    version: int | None = None,
    files: RunFiles | None = None,
) -> Run:
    """Give the run its final status, and free its slot. Only `finalize` calls this."""
    after_commit(tx, fill_slots, ctx)
    results: dict[str, Any] = asdict(outcome) | (
        {"version": version, "files": files} if files else {}
    )
    run = _move(tx, run, **results, finished_at=ctx.now(), wants_slot=False, paused_at=None)
    for waiting in runs.matching(tx, behind=run.id):
        # Only behind a run that waits for none itself, or two could wait for each other.
        ahead = [other.id for other in runs.overlapping(tx, waiting) if other.behind is None]
        runs.update(tx, waiting.id, behind=next(iter(ahead), None))
    return run


def _workflow_id(tx: Transaction, tenant_id: str, task: str, run_id: str) -> str:
    return f"{tenants.get(tx, tenant_id).name}:{task}:{run_id}"


def _insert(ctx: Context, tx: Transaction, new: NewRun, run_id: str, **columns: Any) -> Run:
    task = tasks.find(tx, new.tenant_id, new.task)  # A missed run's task may be removed by now.
    if new.digest:
        task = Task.for_try(new.tenant_id, new.task, new.digest, new.actor)
    spec = tasks.spec_in_force(tx, task) if task else None
    queued_at, time = new.queued_at or ctx.now(), new.logical_time or new.scheduled_for
    filled = replace(
        new,
        queued_at=queued_at,
        pipeline=_join_pipeline(tx, new, time) or run_id,
        digest=task.approved_digest if task else None,
        logical_time=time,
        logical_date=new.logical_date
        or date_in(spec.timezone if spec else None, time or queued_at),
    )
    return runs.insert(
        tx,
        **asdict(filled) | columns,
        id=run_id,
        status=Status.QUEUED,
        workspace=spec.workspace if spec else "",
        pending_digest=task and task.pending_digest,
    )


def _join_pipeline(tx: Transaction, new: NewRun, time: datetime | None) -> str | None:
    """The pipeline run that the run belongs to, if any. This supersedes the task's older run."""
    pipeline = new.pipeline
    if time and not pipeline and new.trigger is not Trigger.TRY:
        linked = tasks.graph(tx, new.tenant_id).connected_to(new.task)
        pipeline = next(iter(pipelines.at_time(tx, new.tenant_id, linked, time)), None)
    if pipeline:
        pipelines.supersede(tx, pipeline, new.task)
    return pipeline


def _start_attempt(
    ctx: Context, tx: Transaction, waiter: Waiter, host_id: str, *, signal: bool
) -> None:
    now = ctx.now()
    if run := runs.start_next_attempt(
        tx,
        waiter,
        status=Status.RUNNING,
        host_id=host_id,
        wants_slot=False,
        # The caller's own run is signalled only if it takes no sandbox: its `admit` may time out.
        wake_at=now if signal else now + _START_TIMEOUT,
    ):
        attempts.insert(tx, run.current, host_id, now)
        queue.mark_served(tx, run.tenant_id, now)


def _move(tx: Transaction, run: Run, status: Status, **columns: Any) -> Run:
    if status not in TRANSITIONS.get(run.status, ()):
        raise IllegalTransition(f"Run {run.id} cannot go from {run.status} to {status}.")
    return runs.update(tx, run.id, status=status, **columns)
