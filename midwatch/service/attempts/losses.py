"""Why an attempt lost its sandbox, and whether its job brought that about."""

from midwatch.model.errors import SandboxLost
from midwatch.model.runs import outcomes
from midwatch.model.runs.run import Attempt, CausedByJob, Outcome, Reason, Status
from midwatch.records import attempts, runs, tasks
from midwatch.sandbox import machine
from midwatch.service import disk
from midwatch.service.attempts.executor import Executor
from midwatch.service.billing import tiers

_FAILING_SECONDS = 10  # How long a job may take to exit after a write has failed.


def diagnose(host: Executor, attempt: Attempt, error: SandboxLost) -> Outcome:
    with host.ctx.db.read() as tx:
        spec, row = tasks.spec_of(tx, runs.fence(tx, attempt)), attempts.get(tx, attempt)
    sandbox_id, lost = row.sandbox_id or "", Outcome(Status.FAILED, Reason.SANDBOX_LOST, str(error))
    if (size := host.disk_stops.get(sandbox_id)) is not None:
        return disk_full(host, attempt, size)
    try:
        sandbox = host.sandboxes.attach(sandbox_id)
    except SandboxLost:
        return lost
    if sandbox.out_of_memory():
        on_host = sandbox.host_memory_was_exhausted
        return outcomes.host_out_of_memory() if on_host else outcomes.out_of_memory(spec.memory)
    if disk_was_exhausted(host):
        return disk_full(host, attempt, sandbox.peak_disk_used)
    if sandbox.ended_from_outside():
        return lost
    if load := machine.overload():
        return outcomes.host_overloaded(load)
    return CausedByJob(Status.FAILED, Reason.SANDBOX_LOST, str(error)) if row.started_at else lost


def disk_was_exhausted(host: Executor) -> bool:
    """Whether a write in any sandbox may just have failed for lack of space."""
    return host.disk_ran_out.within(_FAILING_SECONDS) or disk.exhausted(host.sandboxes.data_folder)


def disk_full(host: Executor, attempt: Attempt, size: int) -> Outcome:
    """The outcome of an attempt that held `size` bytes when the host had no more room."""
    with host.ctx.db.read() as tx:
        run, tried = runs.fence(tx, attempt), attempts.of_run(tx, attempt.run_id)
    limit = tiers.tier_named(host.ctx, run.tier or "").disk
    if limit is not None and size > limit:
        return outcomes.out_of_disk(limit)
    return outcomes.host_disk_full(size, [row.outcome for row in tried[:-1] if row.outcome])


def record(host: Executor, attempt: Attempt, outcome: Outcome) -> None:
    """Store the cause for `settle`, to which the workflow can only say that a step failed."""
    with host.ctx.db.write(attempt.tenant_id) as tx:
        runs.fence(tx, attempt)
        earlier = attempts.get(tx, attempt).outcome
        if earlier is None or earlier.status is Status.SUCCEEDED:
            attempts.update(tx, attempt, outcome=outcome)
