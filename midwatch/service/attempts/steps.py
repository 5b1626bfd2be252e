"""The steps around a job, on its host. Each can be repeated, by this process or the next."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from midwatch.model.dependencies.types import Cause
from midwatch.model.errors import Conflict, SandboxLost, Unavailable
from midwatch.model.runs.run import Attempt, Status
from midwatch.model.units import format_time
from midwatch.records import attempts, runs, tasks
from midwatch.records.attempts import AttemptRow
from midwatch.records.runs import Run
from midwatch.records.tasks import Revision
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.types import SandboxSpec
from midwatch.service import disk
from midwatch.service.attempts import losses
from midwatch.service.attempts.executor import Executor
from midwatch.service.audit import audit_log
from midwatch.service.background import in_background
from midwatch.service.billing import tiers
from midwatch.service.environments import layers, requests
from midwatch.service.runs import gates, lifecycle
from midwatch.service.sync import transfer
from midwatch.service.workspaces import skills

T = TypeVar("T")

_POLL_SECONDS = 0.25
_SALVAGE_SECONDS = 5  # How long the files of a run that was told to stop may take to store.
_ROOM_WAIT = timedelta(seconds=30)  # How long a finished job's files wait for room on the disk.


@dataclass
class StepState:
    run: Run
    row: AttemptRow
    detail: dict[str, Any] = field(default_factory=dict)  # For the audit log.


@dataclass(frozen=True)
class SandboxNeeds:
    spec: SandboxSpec
    # With an environment: the image below it, and its digest.
    image_id: str | None = None
    digest: str | None = None


@contextmanager
def step(host: Executor, attempt: Attempt, name: str) -> Iterator[StepState]:
    """Run a step only for a current attempt, and record it in the audit log when it is done."""
    ctx, began = host.ctx, host.ctx.now()
    with ctx.db.read() as tx:
        state = StepState(runs.fence(tx, attempt), attempts.get(tx, attempt))
    try:
        yield state
    except SandboxLost as error:
        if state.row.sandbox_id:
            losses.record(host, attempt, losses.diagnose(host, attempt, error))
        raise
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
                revision = tasks.revision(tx, attempt.tenant_id, state.run.digest or "")
            needs = sandbox_needs(host, attempt.tenant_id, revision, state.run.tier or "")
            if needs is None:
                _install_again(host, attempt, revision)
            sandbox = _take_sandbox(host, needs.spec)
            # If this fails, the sandbox belongs to nobody, and the reaper removes it.
            with host.ctx.db.write(attempt.tenant_id) as tx:
                run = runs.fence(tx, attempt)
                image_id = needs.image_id or sandbox.image_id
                lifecycle.sandbox_started(host.ctx, tx, run, sandbox.id, image_id, needs.digest)
        state.detail = {"host": host.id, "sandbox": sandbox.id, "image": sandbox.image_id}
    return state.detail


def _install_again(host: Executor, attempt: Attempt, revision: Revision) -> NoReturn:
    """Fail the attempt. The next one waits for an environment that works on this host's image."""
    ctx = host.ctx
    with ctx.db.write(attempt.tenant_id) as tx:
        run = runs.fence(tx, attempt)
        build = requests.request(ctx, tx, run.tenant_id, run.task, revision, Cause.IMAGE, host.id)
        lifecycle.await_build(tx, run, build.id)
    raise Conflict(
        "The image has changed since the dependencies were installed, so the same versions are "
        "installed again."
    )


def _take_sandbox(host: Executor, spec: SandboxSpec) -> Sandbox:
    try:
        return host.take_sandbox(spec)
    except (SandboxLost, Unavailable, OSError) as error:
        if losses.disk_was_exhausted(host):
            raise Unavailable("The host's disk is full; ask the operator to make room.") from error
        raise


def sync_in(host: Executor, attempt: Attempt) -> None:
    ctx = host.ctx
    with step(host, attempt, "sync_in") as state:
        if "sync_in" in state.row.steps or state.run.stop:
            return
        sandbox = sandbox_of(host, state.row)
        with ctx.db.read() as tx:
            revision = tasks.revision(tx, attempt.tenant_id, state.run.digest or "")

        def copy() -> None:
            if files := skills.load(ctx, attempt.tenant_id, revision.skill):
                sandbox.send_files("skill", skills.entries(files))
            transfer.sync_in(ctx, attempt, sandbox)

        _unless_stopped(host, attempt, copy, grace=0)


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

        def copy() -> transfer.Changes:
            sandbox.stop_job()
            return transfer.sync_out(host.ctx, attempt, sandbox)

        try:
            changes = _unless_stopped(host, attempt, copy, grace=_SALVAGE_SECONDS)
        except disk.DiskFull as error:
            if state.row.ended_at and host.ctx.now() < state.row.ended_at + _ROOM_WAIT:
                raise
            losses.record(host, attempt, losses.disk_full(host, attempt, sandbox.disk_used()))
            raise Conflict(str(error)) from None  # Temporal does not retry this one.
        outcome = state.row.outcome
        if changes is None:
            with host.ctx.db.write(attempt.tenant_id) as tx:
                warning = "The run was stopped before its files were stored, so they are lost."
                runs.add_warnings(tx, runs.fence(tx, attempt), [warning])
        elif changes.bulk_delete and outcome and outcome.status is Status.SUCCEEDED:
            detail = f"{changes.deleted} files, over half of the workspace {state.run.workspace}"
            gates.ask(host.ctx, attempt, "bulk_delete", detail, key="bulk_delete")


def _unless_stopped(
    host: Executor, attempt: Attempt, work: Callable[[], T], grace: float
) -> T | None:
    """The result of `work`, or None if that has none `grace` seconds after a stop was requested.

    Work that is left behind fails when `destroy` removes its sandbox.
    """
    running, deadline = in_background(work, attempt.run_id), None
    while True:
        done = wait([running], _POLL_SECONDS).done
        if done and not isinstance(running.exception(), Unavailable):
            return running.result()
        with host.ctx.db.read() as tx:
            if deadline is None and runs.fence(tx, attempt).stop:
                deadline = time.monotonic() + grace
        if deadline is not None and (done or time.monotonic() >= deadline):
            return None
        if done:
            return running.result()


def destroy(host: Executor, attempt: Attempt) -> None:
    with step(host, attempt, "destroy") as state:
        discard(host, attempt, state.row.sandbox_id)


def discard(host: Executor, attempt: Attempt, sandbox_id: str | None) -> None:
    """Release the token and the sandbox. A stale attempt needs that too, so this has no fence."""
    # Side by side: the release waits for the database, which may need the sandbox's disk space.
    releasing = in_background(lambda: host.gateway.release(attempt), attempt.run_id)
    if sandbox_id:
        host.sandboxes.remove(sandbox_id)
    releasing.result()
    host.disk_stops.pop(sandbox_id or "", None)


def sandbox_needs(
    host: Executor, tenant_id: str, revision: Revision, tier: str
) -> SandboxNeeds | None:
    """None if the revision has no environment that works on this host's image."""
    image, cpus = revision.spec.image, tiers.tier_named(host.ctx, tier).cpus
    spec = SandboxSpec(image, revision.spec.memory, cpus)
    if revision.dependencies is None:
        return SandboxNeeds(spec)
    image_id = host.sandboxes.image_id(image)
    found = layers.for_image(host.ctx, host.sandboxes, tenant_id, revision.dependencies, image_id)
    return found and SandboxNeeds(replace(spec, layer=found[1]), image_id, found[0].digest)


def sandbox_of(host: Executor, row: AttemptRow) -> Sandbox:
    if row.sandbox_id is None:
        raise SandboxLost("The attempt has no sandbox; it needs a new one.")
    return host.sandboxes.attach(row.sandbox_id)
