"""Reading a pipeline run, and resuming it at one of its tasks."""

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict
from midwatch.model.pipelines.graph import Graph
from midwatch.model.pipelines.steps import frontier
from midwatch.model.pipelines.views import Pipeline
from midwatch.model.runs.run import OPEN, Reason, Record, Trigger
from midwatch.model.units import format_time
from midwatch.records import pipelines, runs, tasks
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service import access, events
from midwatch.service.billing import quota
from midwatch.service.context import Context
from midwatch.service.runs import event_limits, lifecycle, requests
from midwatch.service.runs.lifecycle import NewRun


def get(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Pipeline:
    """The pipeline run that this run is part of, with the tasks that are still to come."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        run, graph = runs.named(tx, tenant.id, run_id), tasks.graph(tx, tenant.id)
        latest = {run.task: run} | pipelines.latest_with(tx, graph, run)
    graph = Graph({}) if run.is_try else graph  # A try follows and starts nothing.
    shown = graph.with_ancestors(*graph.with_descendants(*latest))
    records = {task: requests.record_of(each, tenant.name) for task, each in latest.items()}
    return {
        "id": run.pipeline,
        "scheduled_for": format_time(run.logical_time) if run.logical_time else None,
        "tasks": [
            {"task": task, "after": [*graph.parents(task)], "run": records.get(task)}
            for task in dict.fromkeys([*graph.in_order(shown), *sorted(shown)])
        ],
    }


def retry(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Record:
    """Run its task again in the same pipeline run, with the same time, params and event."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    with ctx.db.write(tenant.id) as tx:
        old = runs.named(tx, tenant.id, run_id)
        _check_can_retry(tx, old)
        quota.check_queue(ctx, tx, tenant, adding=1)
        new = NewRun(
            tenant.id,
            tasks.named(tx, tenant.id, old.task).name,
            Trigger.API,
            caller.actor,
            params=old.params,
            pipeline=old.pipeline,
            logical_time=old.logical_time,
            logical_date=old.logical_date,
            waits_turn=True,
            has_event=old.has_event,
        )
        run = lifecycle.enqueue(ctx, tx, new)
        if old.has_event:
            event_limits.check(ctx, tx, tenant, event := events.load(ctx, tx, old))
            events.store(ctx, tx, run, event)
        return requests.record_of(run, tenant.name)


def _check_can_retry(tx: Transaction, run: Run) -> None:
    if run.is_try:
        raise Conflict(f"Run {run.id} was a try; repeat it with `midwatch try {run.task}`.")
    graph = tasks.graph(tx, run.tenant_id)
    latest = pipelines.latest_with(tx, graph, run)
    for other in (run, latest.get(run.task, run)):
        if other.status in OPEN:
            raise Conflict(f"Run {other.id} of {run.task} is not over; wait for it, or cancel it.")
    if run.reason is not Reason.UPSTREAM:
        return
    first = frontier(graph, run.task, latest)
    if first == [run.task]:
        return
    if failed := [latest[task].id for task in first if task in latest]:
        remedy = f"run `midwatch retry {failed[0]}`, and it follows"
    elif first:
        remedy = f"`midwatch run {run.task} --pipeline` starts them all"
    else:
        remedy = "it follows when they have"
    raise Conflict(f"The tasks before {run.task} have not all succeeded; {remedy}.")
