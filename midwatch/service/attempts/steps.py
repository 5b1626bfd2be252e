"""The steps around a job, on its host. Each can be repeated, by this process or the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from midwatch.model.errors import SandboxLost
from midwatch.model.runs.run import Attempt, Status
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_time
from midwatch.records import attempts, runs, tasks
from midwatch.records.attempts import AttemptRow
from midwatch.records.runs import Run
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.types import SandboxSpec
from midwatch.service.attempts.executor import Executor
from midwatch.service.audit import audit_log
from midwatch.service.billing import tiers
from midwatch.service.runs import gates, lifecycle
from midwatch.service.sync import transfer
from midwatch.service.workspaces import skills


@dataclass
class StepState:
    run: Run
    row: AttemptRow
    detail: dict[str, Any] = field(default_factory=dict)  # For the audit log.


@contextmanager
def step(host: Executor, attempt: Attempt, name: str) -> Iterator[StepState]:
    """Run a step only for a current attempt, and record it in the audit log when it is done."""
    ctx, began = host.ctx, host.ctx.now()
    with ctx.db.read() as tx:
        state = StepState(runs.fence(tx, attempt), attempts.get(tx, attempt))
    yield state
    with ctx.db.write(attempt.tenant_id) as tx:
        runs.fence(tx, attempt)
        times = attempts.get(tx, attempt).steps
        if name not in times:
            span = [format_time(began), format_time(ctx.now())]
            attempts.update(tx, attempt, steps=times | {name: span})
            detail = {"step": name, "attempt": attempt.number, **state.detail}
            audit_log.record(
                ctx, tx, attempt.tenant_id, audit_log.SYSTEM, "run.step", detail, attempt.run_id
            )


def provision(host: Executor, attempt: Attempt) -> dict[str, str]:
    with step(host, attempt, "provision") as state:
        if state.row.sandbox_id:
            sandbox = sandbox_of(host, state.row)
        else:
            with host.ctx.db.read() as tx:
                spec = tasks.spec_of(tx, state.run)
            sandbox = host.take_sandbox(sandbox_spec(host, spec, state.run.tier or ""))
            # If this fails, the sandbox belongs to nobody, and the reaper removes it.
            with host.ctx.db.write(attempt.tenant_id) as tx:
                run = runs.fence(tx, attempt)
                lifecycle.sandbox_started(host.ctx, tx, run, sandbox.id, sandbox.image_id)
        state.detail = {"host": host.id, "sandbox": sandbox.id, "image": sandbox.image_id}
    return state.detail


def sync_in(host: Executor, attempt: Attempt) -> None:
    ctx = host.ctx
    with step(host, attempt, "sync_in") as state:
        if "sync_in" in state.row.steps or state.run.stop:
            return
        sandbox = sandbox_of(host, state.row)
        with ctx.db.read() as tx:
            revision = tasks.revision(tx, attempt.tenant_id, state.run.digest or "")
        if files := skills.load(ctx, attempt.tenant_id, revision.skill):
            sandbox.send_files("skill", skills.entries(files))
        transfer.sync_in(ctx, attempt, sandbox)


def issue_token(host: Executor, attempt: Attempt) -> dict[str, str]:
    """Returns the token's id and expiry. The token itself goes only to the sandbox."""
    with step(host, attempt, "issue_token") as state:
        sandbox = sandbox_of(host, state.row)
        host.gateway.open(attempt, sandbox.id, sandbox.gateway_socket)
        token = host.gateway.issue(attempt)
        sandbox.set_token(token.jwt)
        state.detail = {"token_id": token.id, "expires_at": format_time(token.expires_at)}
    return state.detail


def sync_out(host: Executor, attempt: Attempt) -> None:
    with step(host, attempt, "sync_out") as state:
        sandbox = sandbox_of(host, state.row)
        sandbox.stop_job()
        changes = transfer.sync_out(host.ctx, attempt, sandbox)
        outcome = state.row.outcome
        if changes.bulk_delete and outcome and outcome.status is Status.SUCCEEDED:
            detail = f"{changes.deleted} files, over half of the workspace {state.run.workspace}"
            gates.ask(host.ctx, attempt, "bulk_delete", detail, key="bulk_delete")


def destroy(host: Executor, attempt: Attempt) -> None:
    with step(host, attempt, "destroy") as state:
        discard(host, attempt, state.row.sandbox_id)


def discard(host: Executor, attempt: Attempt, sandbox_id: str | None) -> None:
    """Release the token and the sandbox. A stale attempt needs that too, so this has no fence."""
    try:
        host.gateway.release(attempt)
    finally:
        if sandbox_id:
            host.sandboxes.remove(sandbox_id)


def sandbox_spec(host: Executor, spec: TaskSpec, tier: str) -> SandboxSpec:
    return SandboxSpec(spec.image, spec.memory, tiers.tier_named(host.ctx, tier).cpus)


def sandbox_of(host: Executor, row: AttemptRow) -> Sandbox:
    if row.sandbox_id is None:
        raise SandboxLost("The attempt has no sandbox; it needs a new one.")
    return host.sandboxes.attach(row.sandbox_id)
