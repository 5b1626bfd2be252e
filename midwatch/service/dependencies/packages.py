"""Showing and updating a task's environment."""

from midwatch.model.access import Caller, Right
from midwatch.model.dependencies.types import UNFINISHED, BuildStatus, BuildView, Cause, Environment
from midwatch.model.errors import Conflict
from midwatch.model.units import format_time
from midwatch.records import environments, runs, tasks
from midwatch.records.database import Transaction
from midwatch.records.environments import Build
from midwatch.records.tasks import Revision, Task
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.dependencies import build_log
from midwatch.service.environments import requests


def get(ctx: Context, caller: Caller, tenant_name: str, name: str) -> Environment:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        task = tasks.named(tx, tenant.id, name)
        return _environment(ctx, tx, tenant.id, name, _approved_revision(tx, task).dependencies)


def of_run(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Environment:
    """The environment of a run. A try needs this, as its revision belongs to no task."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        run = runs.named(tx, tenant.id, run_id)
        key = tasks.revision(tx, tenant.id, run.digest).dependencies if run.digest else None
        return _environment(ctx, tx, tenant.id, run.task, key)


def update(ctx: Context, caller: Caller, tenant_name: str, name: str) -> Environment:
    """Resolve the declaration again. That lets new code run, so it is an approval."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE)
    with ctx.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        revision = _approved_revision(tx, task)
        if revision.dependencies is None:
            raise Conflict(f"{name} has nothing to update; declare packages under `dependencies`.")
        build = requests.request(ctx, tx, tenant.id, task.name, revision, Cause.UPDATE)
        if build.cause is Cause.IMAGE:
            raise Conflict(f"The packages of {name} are being installed; update them afterwards.")
        detail = {"task": task.name, "build": build.id}
        audit_log.record(ctx, tx, tenant.id, caller.actor, "dependencies.update", detail)
    return get(ctx, caller, tenant_name, name)


def warnings(tx: Transaction, task: Task) -> list[str]:
    """For a task whose approved revision has no environment because its build failed."""
    if task.approved_digest is None:
        return []
    key = tasks.revision(tx, task.tenant_id, task.approved_digest).dependencies
    latest = _latest(tx, task.tenant_id, key)
    if not latest or latest.status in UNFINISHED or requests.ready(tx, task.tenant_id, key):
        return []
    return [f"The dependencies of its approved revision are not installed. {latest.message}"]


def _environment(
    ctx: Context, tx: Transaction, tenant_id: str, task: str, key: str | None
) -> Environment:
    current = next(iter(requests.ready(tx, tenant_id, key)), None)
    latest = _latest(tx, tenant_id, key)
    return {
        "task": task,
        "declared": key is not None,
        "digest": current.digest if current else None,
        "size": current.root.size if current and current.root else 0,
        "packages": environments.details(tx, current).packages if current else [],
        "build": _view(ctx, tx, latest) if latest else None,
    }


def _approved_revision(tx: Transaction, task: Task) -> Revision:
    revision = tasks.revision(tx, task.tenant_id, task.approved_digest or task.digest)
    if revision.dependencies and task.approved_digest is None:
        raise Conflict(
            f"{task.name} is not approved, so nothing is installed for it; run "
            f"`midwatch approve {task.name}`."
        )
    return revision


def _latest(tx: Transaction, tenant_id: str, key: str | None) -> Build | None:
    found = environments.matching(tx, tenant_id=tenant_id, key=key) if key else []
    return next((build for build in found if build.status is not BuildStatus.REMOVED), None)


def _view(ctx: Context, tx: Transaction, build: Build) -> BuildView:
    details = environments.details(tx, build)
    return {
        "id": build.id,
        "workflow_id": requests.workflow_id(tx, build),
        "status": build.status.value,
        "message": build.message,
        "requested_at": format_time(build.requested_at),
        "finished_at": format_time(build.finished_at) if build.finished_at else None,
        "changes": details.changes,
        "log": build_log.unseal(ctx, build, details.log),
        "log_size": details.log_size,
    }
