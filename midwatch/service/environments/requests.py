"""Asking for an environment to be built. The row of a queued build is its workflow's outbox."""

from contextlib import suppress

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from midwatch.model.dependencies.activity_io import WORKFLOW
from midwatch.model.dependencies.types import UNFINISHED, BuildStatus, Cause
from midwatch.model.runs.temporal_names import TASK_QUEUE
from midwatch.records import environments, runs, tenants
from midwatch.records.database import Transaction, after_commit
from midwatch.records.environments import Build
from midwatch.records.runs import Run
from midwatch.records.tasks import Revision
from midwatch.service.context import Context
from midwatch.service.temporal_client import search_attributes

_TIMEOUT_SECONDS = 10


def request(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    task: str,
    revision: Revision,
    cause: Cause,
    host_id: str | None = None,
) -> Build:
    """The build that is under way for this declaration, or else a new one."""
    for build in environments.matching(tx, tenant_id=tenant_id, key=revision.dependencies):
        if build.status in UNFINISHED:
            return build
    build = environments.insert(
        tx,
        id=runs.new_id(),
        tenant_id=tenant_id,
        key=revision.dependencies,
        task=task,
        revision=revision.digest,
        cause=cause,
        status=BuildStatus.QUEUED,
        host_id=host_id,
        requested_at=ctx.now(),
    )
    after_commit(tx, start_workflow, ctx, build)
    return build


def ready(tx: Transaction, tenant_id: str, key: str | None) -> list[Build]:
    """The declaration's environments, newest first. There is one for each platform."""
    if key is None:
        return []
    return environments.matching(tx, tenant_id=tenant_id, key=key, status=BuildStatus.READY)


def on_approval(
    ctx: Context, tx: Transaction, tenant_id: str, task: str, revision: Revision
) -> None:
    if revision.dependencies and not ready(tx, tenant_id, revision.dependencies):
        request(ctx, tx, tenant_id, task, revision, Cause.APPROVAL)


def awaited_by(ctx: Context, tx: Transaction, run: Run, revision: Revision) -> Build | None:
    """The build that the run must wait for, or has waited for in vain. None if it can start."""
    if (key := revision.dependencies) is None:
        return None
    awaited = run.awaited_build and environments.find(tx, id=run.awaited_build, key=key)
    if awaited and awaited.status in (*UNFINISHED, BuildStatus.FAILED):
        return awaited
    if ready(tx, run.tenant_id, key):
        return None
    # An earlier failure is not final: the index may have been down.
    return request(ctx, tx, run.tenant_id, run.task, revision, Cause.RUN)


def workflow_id(tx: Transaction, build: Build) -> str:
    return f"{tenants.get(tx, build.tenant_id).name}:{build.task}:dependencies-{build.id}"


def start_workflow(ctx: Context, build: Build) -> None:
    with ctx.db.read() as tx:
        tenant, name = tenants.get(tx, build.tenant_id).name, workflow_id(tx, build)

    async def start(client: Client) -> None:
        with suppress(WorkflowAlreadyStartedError):
            await client.start_workflow(
                WORKFLOW,
                build.id,
                id=name,
                task_queue=TASK_QUEUE,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=f"The dependencies of `{build.task}` for `{tenant}`",
                search_attributes=search_attributes(tenant, build.task),
            )

    ctx.temporal.call(start, _TIMEOUT_SECONDS)
