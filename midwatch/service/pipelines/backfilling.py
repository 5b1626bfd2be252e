"""Planning, starting, reading and cancelling a backfill."""

from dataclasses import dataclass, field
from datetime import date, datetime

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Conflict, OverLimit
from midwatch.model.page import Page, page_of
from midwatch.model.pipelines.views import BackfillPlan, BackfillStatus, BackfillView
from midwatch.model.runs.run import Outcome, Status
from midwatch.model.units import format_time, pluralize
from midwatch.records import backfills, runs, tasks
from midwatch.records.backfills import Backfill
from midwatch.records.database import Transaction
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.billing import quota, tiers
from midwatch.service.context import Context
from midwatch.service.runs import backfill_progress, control, requests
from midwatch.service.runs.backfill_progress import view

_CANCEL_BATCH = 25


@dataclass(frozen=True)
class Wanted:
    task: str
    first: date
    last: date
    parallel: int = 1
    rerun: bool = False
    params: dict[str, str] = field(default_factory=dict)


def plan(ctx: Context, caller: Caller, tenant_name: str, wanted: Wanted) -> BackfillPlan:
    return _plan(ctx, access.tenant(ctx, caller, tenant_name, Right.READ), wanted)


def start(ctx: Context, caller: Caller, tenant_name: str, wanted: Wanted) -> BackfillView:
    """If the same backfill is under way, this gives that one."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    planned, tier = _plan(ctx, tenant, wanted), tiers.tier_named(ctx, tenant.tier)
    asked = {
        "first": wanted.first.isoformat(),
        "last": wanted.last.isoformat(),
        "rerun": wanted.rerun,
        "params": wanted.params,
    }
    with ctx.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, wanted.task)
        for other in backfills.running(tx, tenant_id=tenant.id, task=task.name):
            if asked.items() <= vars(other).items():
                return view(tx, other)
            raise Conflict(
                f"A backfill of {task.name} from {other.first} to {other.last} is under way; wait "
                f"for it, or run `midwatch backfill {task.name} --cancel`."
            )
        if (left := planned["runs_left"]) is not None and planned["runs"] > left:
            raise OverLimit(
                f"That takes up to {pluralize(planned['runs'], 'run')}, and the {tier.name} tier "
                f"has {left} left this month; "
                "give fewer days, or ask the operator for a higher tier."
            )
        backfill = backfills.insert(
            tx,
            ctx.now(),
            tenant_id=tenant.id,
            task=task.name,
            actor=caller.actor,
            parallel=min(wanted.parallel, tier.concurrent_runs or wanted.parallel),
            times=[int(datetime.fromisoformat(time).timestamp()) for time in planned["times"]],
            **asked,
        )
        _audit(ctx, tx, caller, backfill, "backfill.started")
        return view(tx, backfill_progress.advance(ctx, tx, backfill))


def get(ctx: Context, caller: Caller, tenant_name: str, backfill_id: str) -> BackfillView:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        return view(tx, backfills.named(tx, tenant.id, backfill_id))


def listing(
    ctx: Context, caller: Caller, tenant_name: str, task: str, after: str | None, limit: int
) -> Page[BackfillView]:
    """Newest first."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        last = None if after is None else backfills.named(tx, tenant.id, after)
        found = backfills.of_task(
            tx, tenant.id, tasks.named(tx, tenant.id, task).name, last, limit + 1
        )
        return page_of([view(tx, each) for each in found], limit, lambda each: each["id"])


def cancel(ctx: Context, caller: Caller, tenant_name: str, backfill_id: str) -> BackfillView:
    """Start no more of its due times, and cancel its runs."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    cancelled = Outcome(Status.CANCELLED, None, f"Cancelled by {caller.actor}.")
    while True:
        with ctx.db.write(tenant.id) as tx:
            backfill = backfills.named(tx, tenant.id, backfill_id)
            if backfill.is_running:
                ending = {"status": BackfillStatus.CANCELLED, "message": cancelled.message}
                backfill = backfills.update(tx, backfill, ctx.now(), **ending)
                _audit(ctx, tx, caller, backfill, "backfill.cancelled")
            going = [r for r in runs.open_of(tx, tenant.id, backfill=backfill.id) if not r.stop]
            if not going:
                return view(tx, backfill)
            # Newest first, so that no cancellation lets a waiting run start.
            for run in reversed(going[-_CANCEL_BATCH:]):
                control.stop(ctx, tx, run, caller.actor, cancelled)


def _plan(ctx: Context, tenant: Tenant, wanted: Wanted) -> BackfillPlan:
    with ctx.db.read() as tx:
        task, graph = tasks.named(tx, tenant.id, wanted.task).name, tasks.graph(tx, tenant.id)
        requests.check_pipeline_params(tx, tenant.id, task, wanted.params)
        calendar = tasks.calendar(tx, tenant.id, task, graph)
        due = calendar.past_times(wanted.first, wanted.last, ctx.now())
        found = {
            time: backfill_progress.to_start(tx, graph, tenant.id, task, time, wanted.rerun)
            for time in due
        }
        # A time that other runs are working on counts in full, as they may fail.
        starts = {time: graph.roots(task) if s is None else s for time, s in found.items()}
        times = [format_time(time) for time in due if starts[time]]
        return {
            "task": task,
            "due": len(due),
            "count": len(times),
            "times": times,
            "runs": sum(len(graph.with_descendants(*first)) for first in starts.values()),
            "runs_left": quota.runs_left(ctx, tx, tenant),
        }


def _audit(ctx: Context, tx: Transaction, caller: Caller, backfill: Backfill, kind: str) -> None:
    detail = {key: vars(backfill)[key] for key in ("task", "first", "last")}
    detail |= {"backfill": backfill.id, "times": len(backfill.times)}
    audit_log.record(ctx, tx, backfill.tenant_id, caller.actor, kind, detail)
