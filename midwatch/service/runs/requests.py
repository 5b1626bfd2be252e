"""Starting a run through the API, and reading runs' records."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Conflict, Invalid
from midwatch.model.names import ONE_OFF_PREFIX, check_name
from midwatch.model.page import Page, page_of
from midwatch.model.runs.run import Record, Status, Trigger, no_files
from midwatch.model.taskfile.validate import check_params
from midwatch.model.units import format_money, format_seconds, format_time
from midwatch.records import logs, retention, runs, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.billing import quota
from midwatch.service.context import Context
from midwatch.service.runs import lifecycle
from midwatch.service.runs.lifecycle import NewRun


def start(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    task_name: str,
    params: Mapping[str, str],
    *,
    key: str | None = None,
    at: datetime | None = None,
    for_time: str | None = None,
    pipeline: bool = False,
) -> Record:
    """With `pipeline`, this starts the task's roots instead, and gives the first one's record."""
    arrived = ctx.now()
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    if at and at > arrived + timedelta(days=3660):
        raise Invalid("That time is over ten years away; check its year.")
    with ctx.db.write(tenant.id) as tx:
        names = tasks.graph(tx, tenant.id).roots(task_name) if pipeline else [task_name]
        if not names:
            raise Conflict(
                f"The `after` of {task_name} forms a cycle; approve the newer revisions."
            )
        if key is not None and (first := runs.find(tx, tenant_id=tenant.id, request_key=key)):
            time = None
            if for_time is not None:
                time = tasks.calendar(tx, tenant.id, task_name).read(for_time)
            return _repeated(first, names[0], params, time, tenant)
        if key is not None and (removed := retention.run_of_used_key(tx, tenant.id, key)):
            raise Conflict(
                f"That id already started run {removed}, which is older than the tier's keep_runs; "
                "choose another id to run the task again."
            )
        if at and at < arrived - timedelta(minutes=1):
            raise Invalid(f"{format_time(at)} is in the past; give a later time, or none for now.")
        task = tasks.named(tx, tenant.id, task_name)
        if pipeline:
            check_pipeline_params(tx, tenant.id, task.name, params)
        else:
            check_params(tasks.spec_in_force(tx, task), params)
        quota.check_queue(ctx, tx, tenant, adding=len(names))
        new = NewRun(
            tenant.id,
            task.name,
            Trigger.API,
            caller.actor,
            params=dict(params),
            scheduled_for=at,
            queued_at=arrived,
        )
        if pipeline or for_time is not None:
            new = standing_for(ctx, tx, new, for_time)
        first = lifecycle.enqueue(ctx, tx, replace(new, task=names[0], request_key=key))
        for name in names[1:]:
            lifecycle.enqueue(ctx, tx, replace(new, task=name, pipeline=first.pipeline))
        return record_of(first, tenant.name)


def standing_for(ctx: Context, tx: Transaction, new: NewRun, text: str | None) -> NewRun:
    """Give the run the logical time that was typed, or else the time at which it starts."""
    calendar = tasks.calendar(tx, new.tenant_id, new.task)
    time = (new.scheduled_for or ctx.now()) if text is None else calendar.read(text)
    return replace(new, logical_time=time, logical_date=calendar.date_of(time), waits_turn=True)


def pipeline_params(tx: Transaction, tenant_id: str, task: str) -> dict[str, str]:
    """Params flow down a pipeline, so any task on the way to this one may declare them."""
    lineage = sorted(tasks.graph(tx, tenant_id).with_ancestors(task))
    return {k: v for t in lineage for k, v in tasks.spec_named(tx, tenant_id, t).params.items()}


def check_pipeline_params(
    tx: Transaction, tenant_id: str, task: str, params: Mapping[str, str]
) -> None:
    declared = pipeline_params(tx, tenant_id, task) if params else {}
    spec = tasks.spec_named(tx, tenant_id, task)
    check_params(spec.model_copy(update={"params": declared}), params)


def get(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Record:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        return record_of(runs.named(tx, tenant.id, run_id), tenant.name)


def listing(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    *,
    task: str | None = None,
    status: Status | None = None,
    since: datetime | None = None,
    backfill: str | None = None,
    tries: bool = True,
    after: str | None = None,
    limit: int,
) -> Page[Record]:
    """Newest first."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    task = None if task is None else check_name("task", task)
    with ctx.db.read() as tx:
        last = None if after is None else runs.named(tx, tenant.id, after)
        found = runs.page(
            tx,
            tenant.id,
            task=task,
            status=status,
            since=since,
            after=last,
            limit=limit + 1,
            backfill=backfill,
            tries=tries,
        )
    return page_of([record_of(run, tenant.name) for run in found], limit, lambda run: run["id"])


def log_sizes_of_open(ctx: Context, run_ids: Iterable[str]) -> dict[str, int]:
    """For long polls, whose callers have already been allowed to read these runs."""
    with ctx.db.read() as tx:
        return logs.sizes_of_open(tx, run_ids)


def record(tx: Transaction, run: Run) -> Record:
    return record_of(run, tenants.get(tx, run.tenant_id).name)


def _repeated(
    first: Run, task: str, params: Mapping[str, str], time: datetime | None, tenant: Tenant
) -> Record:
    # A one-off task gets a new name with each request.
    same_task = first.task == task or all(n.startswith(ONE_OFF_PREFIX) for n in (first.task, task))
    if not same_task or first.params != params or time not in (None, first.logical_time):
        raise Conflict(
            f"That id already started run {first.id}, of {first.task} and with its own "
            "parameters and time; choose another id."
        )
    return record_of(first, tenant.name)


def record_of(run: Run, tenant: str) -> Record:
    def time(moment: datetime | None) -> str | None:
        return format_time(moment) if moment else None

    return {
        "id": run.id,
        "workflow_id": run.workflow_id,
        "tenant": tenant,
        "task": run.task,
        "workspace": run.workspace,
        "digest": run.digest,
        "pending_digest": run.pending_digest,
        "trigger": run.trigger.value,
        "pipeline": run.pipeline,
        "status": run.status.value,
        "reason": run.reason.value if run.reason else None,
        "message": run.message,
        "exit_code": run.exit_code,
        "attempts": run.attempt,
        "scheduled_for": time(run.logical_time),
        "queued_at": format_time(run.queued_at),
        "started_at": time(run.started_at),
        "finished_at": time(run.finished_at),
        "version": run.version,
        "image_id": run.image_id,
        "dependencies_digest": run.dependencies_digest,
        "files": run.files or no_files(),
        "egress": {"allowed": run.egress_allowed, "denied": run.egress_denied},
        "warnings": run.warnings,
        "deliveries": run.deliveries or [],
        "usage": {
            "sandbox_seconds": format_seconds(run.sandbox_ms),
            "input_tokens": run.input_tokens,
            "output_tokens": run.output_tokens,
            "model_cost_usd": format_money(run.model_cost),
        },
    }
