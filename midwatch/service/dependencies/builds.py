"""A build's states: it is queued, placed on a host, and then ready or failed."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.dependencies.activity_io import BuildAttempt, BuildResult, Conclusion
from midwatch.model.dependencies.types import UNFINISHED, BuildStatus, Cause, Package, changes
from midwatch.model.errors import Fenced, Invalid, NotFound, OverLimit
from midwatch.model.health import Timing
from midwatch.model.runs.placement import HostCapacity
from midwatch.model.units import format_duration
from midwatch.records import environments, retention, runs, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.environments import DAY, Build
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.environments import requests
from midwatch.service.notifications import outbox
from midwatch.service.runs import lifecycle, scheduler

MAX_TIME_PER_DAY = timedelta(hours=2)  # On a tier that limits runs. Builds are not billed.
TIMEOUT = timedelta(minutes=20)  # For the installers.
_MAX_ATTEMPT = TIMEOUT + timedelta(minutes=10)  # With starting the sandbox and storing the result.
_PER_HOST = 2


class MustWait(Exception):
    """No host can take the build just now."""


def place(ctx: Context, build_id: str) -> BuildAttempt | None:
    """Begin another attempt, which fences any earlier one. None if the build is over."""
    with ctx.db.read() as tx:
        build = environments.find(tx, id=build_id)
    if build is None:
        return None
    with ctx.db.write(build.tenant_id) as tx:
        build = environments.find(tx, id=build_id)
        if build is None or build.status not in UNFINISHED:
            return None
        try:
            check_allowed(tx, build)
            _check_time_left(ctx, tx, build)
            host_id = _choose_host(ctx, tx, build)
        except (Invalid, NotFound, OverLimit) as error:
            fail(ctx, tx, build, str(error))
            return None
        build = environments.update(
            tx,
            build.id,
            status=BuildStatus.INSTALLING,
            host_id=host_id,
            attempt=build.attempt + 1,
            started_at=build.started_at or ctx.now(),
        )
    grace = ctx.settings.host_grace.total_seconds()
    return BuildAttempt(build.tenant_id, build.id, build.attempt, host_id, grace)


def fence(tx: Transaction, attempt: BuildAttempt) -> Build:
    """The build, if this attempt is still its current one."""
    current = {"status": BuildStatus.INSTALLING, "attempt": attempt.number}
    if build := environments.find(tx, id=attempt.build_id, **current):
        return build
    raise Fenced(f"Attempt {attempt.number} of build {attempt.build_id} is over.")


def check_allowed(tx: Transaction, build: Build) -> None:
    if tenants.get(tx, build.tenant_id).suspended:
        raise Invalid("The tenant is suspended, so nothing is installed.")
    if not environments.is_approved(tx, build):
        raise Invalid("No approved task declares these packages any more.")


def succeed(
    ctx: Context,
    tx: Transaction,
    build: Build,
    packages: list[Package],
    requests_sent: audit_log.Detail,
    **result: Any,
) -> Build:
    earlier = requests.ready(tx, build.tenant_id, build.key)
    changed = changes(environments.details(tx, earlier[0]).packages, packages) if earlier else []
    # Another platform keeps its environment, unless the versions are new.
    same = [each for each in earlier if each.platform == result["platform"]]
    if replaced := same if build.cause is Cause.IMAGE else earlier:
        environments.remove(tx, replaced, ctx.now())
        retention.request_sweep(tx, build.tenant_id)
    build = _finish(ctx, tx, build, BuildStatus.READY, packages=packages, changes=changed, **result)
    detail = {"digest": build.digest, "packages": len(packages), **requests_sent}
    _audit(ctx, tx, build, "dependencies.installed", detail)
    return build


def fail(
    ctx: Context,
    tx: Transaction,
    build: Build,
    message: str,
    requests_sent: audit_log.Detail | None = None,
) -> None:
    awaited = runs.open_of(tx, build.tenant_id, awaited_build=build.id)
    _finish(ctx, tx, build, BuildStatus.FAILED, message=message)
    _audit(ctx, tx, build, "dependencies.failed", {"message": message, **(requests_sent or {})})
    # A run that waited fails with the same message, and notifies by itself.
    if build.cause is Cause.APPROVAL and not awaited and environments.is_approved(tx, build):
        outbox.enqueue(
            ctx,
            tx,
            build.tenant_id,
            kind="dependencies",
            title=f"The dependencies of {build.task} did not install",
            body=f"{message}\n`midwatch deps {build.task} --log` shows the installer's output.",
            coalesce_key=f"dependencies:{build.task}",
        )


def conclude(ctx: Context, conclusion: Conclusion) -> BuildResult:
    """Fail the build unless it is over, and say how it ended."""
    with ctx.db.read() as tx:
        build = environments.find(tx, id=conclusion.build_id)
    if build and build.status in UNFINISHED:
        with ctx.db.write(build.tenant_id) as tx:
            build = environments.find(tx, id=build.id)
            if build and build.status in UNFINISHED:
                fail(ctx, tx, build, f"Installing did not finish: {conclusion.fault}")
                build = environments.find(tx, id=build.id)
    if build is None:
        return BuildResult(
            None, "There is no such build; `midwatch deps TASK --update` starts one."
        )
    return BuildResult(build.digest, build.message)


def reconcile(ctx: Context) -> None:
    """Periodic: start the workflows that Temporal lacks, and end the builds of closed ones."""
    with ctx.db.read() as tx:
        found = {requests.workflow_id(tx, build): build for build in environments.unfinished(tx)}
    for workflow_id, build in found.items():
        with isolated(build=build.id):
            status = _workflow_status(ctx, workflow_id)
            if status is None:
                requests.start_workflow(ctx, build)
            elif status is WorkflowExecutionStatus.COMPLETED:
                _build_again(ctx, build)
            elif status is not WorkflowExecutionStatus.RUNNING:
                fault = f"its workflow was ended in Temporal ({status.name.lower()})."
                conclude(ctx, Conclusion(build.id, fault))


def stuck(ctx: Context, tx: Transaction, reporting: Sequence[HostCapacity]) -> list[Build]:
    """The builds that wait for the platform, and not for their installers or for other builds."""
    now, timing, found = ctx.now(), Timing(ctx.settings.stall_timeout), environments.unfinished(tx)
    working = {host.id for host in reporting if host.fault is None}
    installing = [build for build in found if build.status is BuildStatus.INSTALLING]
    busy = Counter(build.host_id for build in installing)

    def is_stuck(build: Build) -> bool:
        if build.started_at:
            overdue = now - build.started_at > build.attempt * _MAX_ATTEMPT
            return overdue or build.host_id not in working
        return not (
            any(other.tenant_id == build.tenant_id for other in installing)
            or any(busy[host_id] >= _PER_HOST for host_id in working)
            or environments.any_finished_since(tx, now - timing.confirm)  # Its turn has just come.
        )

    return [build for build in found if now - build.requested_at > timing.stall and is_stuck(build)]


def _build_again(ctx: Context, seen: Build) -> None:
    """If its row is still unfinished, the database is from a backup that lacks the result."""
    with ctx.db.write(seen.tenant_id) as tx:
        build = environments.find(tx, id=seen.id)
        if build and build.status in UNFINISHED:
            revision = tasks.revision(tx, build.tenant_id, build.revision)
            _finish(ctx, tx, build, BuildStatus.REMOVED, started_at=None)
            requests.request(
                ctx, tx, build.tenant_id, build.task, revision, build.cause, build.host_id
            )


def _workflow_status(ctx: Context, workflow_id: str) -> WorkflowExecutionStatus | None:
    async def describe(client: Client) -> WorkflowExecutionStatus | None:
        try:
            return (await client.get_workflow_handle(workflow_id).describe()).status
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    return ctx.temporal.call(describe)


def _check_time_left(ctx: Context, tx: Transaction, build: Build) -> None:
    tier = tiers.tier_named(ctx, tenants.get(tx, build.tenant_id).tier)
    spans = (
        each.finished_at - each.started_at
        for each in environments.matching(tx, tenant_id=build.tenant_id)
        if each.started_at and each.finished_at and each.finished_at > ctx.now() - DAY
    )
    if tier.runs_per_month is not None and sum(spans, timedelta()) >= MAX_TIME_PER_DAY:
        raise OverLimit(
            f"Installing has taken {format_duration(MAX_TIME_PER_DAY)} in the last day, which is "
            f"the most on the {tier.name} tier; try again tomorrow."
        )


def _choose_host(ctx: Context, tx: Transaction, build: Build) -> str:
    others = [each for each in environments.unfinished(tx) if each.id != build.id]
    others = [each for each in others if each.status is BuildStatus.INSTALLING]
    if any(each.tenant_id == build.tenant_id for each in others):
        raise MustWait("Waits for another build of this tenant.")
    image = tasks.revision(tx, build.tenant_id, build.revision).spec.image
    known = scheduler.known_hosts(ctx, tx)
    suited = [host for host in known if image in host.images]
    if not suited and any(host.seen_at > build.requested_at for host in known):
        raise NotFound(
            f"No host has the image {image}; the operator can add it with `midwatch image build`."
        )
    alive = ctx.now() - scheduler.MAX_HOST_SILENCE
    usable = [host.id for host in suited if host.takes_runs and host.seen_at >= alive]
    if build.cause is Cause.IMAGE and build.host_id in usable:
        usable = [build.host_id]
    busy = Counter(each.host_id for each in others)
    if free := [host_id for host_id in usable if busy[host_id] < _PER_HOST]:
        return min(free, key=lambda host_id: busy[host_id])
    raise MustWait("Waits for a host.")


def _finish(ctx: Context, tx: Transaction, build: Build, status: BuildStatus, **more: Any) -> Build:
    for run in runs.open_of(tx, build.tenant_id, awaited_build=build.id):
        lifecycle.wake(ctx, tx, run)
    return environments.update(tx, build.id, status=status, finished_at=ctx.now(), **more)


def _audit(
    ctx: Context, tx: Transaction, build: Build, kind: str, detail: audit_log.Detail
) -> None:
    detail = {"task": build.task, "build": build.id, **detail}
    audit_log.record(ctx, tx, build.tenant_id, audit_log.SYSTEM, kind, detail)
