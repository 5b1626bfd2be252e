"""`admit`: checks approval, tier and quota before each attempt."""

from dataclasses import replace
from itertools import filterfalse

from midwatch.model.access import Tenant
from midwatch.model.billing import tiers as tier_rules
from midwatch.model.dependencies.types import BuildStatus
from midwatch.model.errors import Invalid, NotFound, OverLimit, Unavailable
from midwatch.model.runs.activity_io import NextAction, Placement, Request
from midwatch.model.runs.run import ACTIVE, OPEN, Outcome, Reason, Status, Trigger
from midwatch.model.runs.workflow_input import RUN_EXAMPLE
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_size, format_time
from midwatch.records import attempts, runs, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.records.tasks import Revision, Task
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated
from midwatch.service.billing import quota, tiers
from midwatch.service.context import Context
from midwatch.service.environments import requests as environment_requests
from midwatch.service.runs import control, lifecycle, scheduler, settlement, temporal_starts
from midwatch.service.runs.finalize import close, ended
from midwatch.service.runs.ownership import Workflow, check_owner
from midwatch.service.secrets import secret_store

# For these, the length of the queue was checked before the row was made.
_CHECKED_ON_ARRIVAL = (Trigger.API, Trigger.WEBHOOK, Trigger.FILES, Trigger.TRY)


class _Refusal(Exception):
    def __init__(self, reason: Reason, message: str, status: Status = Status.REFUSED) -> None:
        self.outcome = Outcome(status, reason, message)


def admit(ctx: Context, workflow: Workflow, request: Request) -> NextAction:
    """Safe to repeat, and repeated whenever a waiting workflow wakes."""
    with ctx.db.read() as tx:
        tenant = tenants.find(tx, request.tenant)
    if tenant is None:
        raise NotFound(f"There is no tenant {request.tenant}; type the input like {RUN_EXAMPLE}")
    with ctx.db.write(tenant.id) as tx:
        run = _bind(ctx, tx, tenant, workflow, request)
        if run is None:
            return NextAction(None, "Nothing to run: this time is not due, or already has a run.")
        if run.status is Status.QUEUED and run.stop:
            control.close_stopped(ctx, tx, run, audit_log.SYSTEM)
        elif _needs_checks(ctx, tx, run):
            try:
                _check_and_queue(ctx, tx, tenants.get(tx, tenant.id), run)
            except _Refusal as refusal:
                _refuse(ctx, tx, run, refusal.outcome)
    if run.status in ACTIVE and run.host_id is None:  # A new workflow took it over at its gate.
        return settlement.settle(ctx, run.current, Outcome(Status.SUCCEEDED, exit_code=0))
    with ctx.db.read() as tx:
        action = _next_action(ctx, tx, runs.get(tx, run.id))
    return replace(action, pipeline=run.pipeline) if ctx.temporal.can_tag_pipelines else action


def wake_unplaceable(ctx: Context) -> None:
    """Periodic: have `admit` refuse each run that no host suits, since it blocks its queue."""
    for waiter in scheduler.unplaceable(ctx):
        with isolated(run_id=waiter.run_id), ctx.db.write(waiter.tenant_id) as tx:
            lifecycle.wake(ctx, tx, runs.get(tx, waiter.run_id))


def _bind(
    ctx: Context, tx: Transaction, tenant: Tenant, workflow: Workflow, request: Request
) -> Run | None:
    """Find or create the run that this workflow execution acts for."""
    if request.run_id:
        return check_owner(runs.get(tx, request.run_id), workflow)
    mine = {
        run.workflow_run_id: run
        for run in runs.of_workflow(tx, workflow.id)
        if (run.tenant_id, run.task) == (tenant.id, request.task)
    }
    if run := mine.get(workflow.run_id):
        return run
    if run := mine.get(None):
        return lifecycle.bind(tx, run, workflow)

    new = temporal_starts.new_run(ctx, tx, tenant.id, request)
    return lifecycle.create(ctx, tx, new, workflow) if new else None


def _needs_checks(ctx: Context, tx: Transaction, run: Run) -> bool:
    if run.status in ACTIVE:
        # Once it has a sandbox, this can only be a late retry of an `admit` that was answered.
        return run.host_id is not None and attempts.get(tx, run.current).sandbox_id is None
    early = run.trigger is Trigger.API and run.scheduled_for and run.scheduled_for > ctx.now()
    return run.status is Status.QUEUED and not early


def _check_and_queue(ctx: Context, tx: Transaction, tenant: Tenant, run: Run) -> None:
    task = tasks.of_run(tx, run)
    if task is None or task.approved_digest is None or _approval_is_used(tx, task, run):
        raise _Refusal(
            Reason.NOT_APPROVED,
            f"{run.task} is not approved; see it with `midwatch review {run.task}`, then run "
            f"`midwatch approve {run.task}`.",
        )
    revision = tasks.revision(tx, tenant.id, task.approved_digest)
    spec = revision.spec
    _check_tier(ctx, tenant, run.tier or tenant.tier, spec)
    _check_resources(ctx, tx, run, spec)
    if first := run.admitted_at is None:
        earlier = _overlapping(tx, run, spec)
        try:
            if run.trigger not in _CHECKED_ON_ARRIVAL:
                quota.check_queue(ctx, tx, tenant, adding=0)
            admitted_at = quota.reserve(ctx, tx, tenant, ctx.now())
        except OverLimit as error:
            raise _Refusal(Reason.QUOTA, str(error)) from None
        run = lifecycle.admit(tx, run, admitted_at, tenant.tier)
        run = _apply_overlap(ctx, tx, run, spec, earlier)
    build_id = _awaited_build(ctx, tx, run, revision)
    requested = lifecycle.request_slot(ctx, tx, run, task, spec, build_id)
    if first or requested.digest != run.digest:
        detail = {
            "task": run.task,
            "trigger": run.trigger,
            "digest": task.approved_digest,
            "approved_by": task.approved_by,
        }
        audit_log.record(ctx, tx, tenant.id, run.actor, "run.admitted", detail, run.id)


def _approval_is_used(tx: Transaction, task: Task, run: Run) -> bool:
    """A one-off's approval is for one run, and `close` withdraws it at that run's end."""
    return task.one_off and run.admitted_at is None and bool(runs.admitted_of_task(tx, run))


def _check_tier(ctx: Context, tenant: Tenant, tier: str, spec: TaskSpec) -> None:
    if tenant.suspended:
        raise _Refusal(
            Reason.TIER,
            f"The tenant is suspended; an operator can `midwatch tenant resume {tenant.name}`.",
        )
    try:
        tier_rules.check_task(tiers.tier_named(ctx, tier), spec)
    except (OverLimit, NotFound, Invalid) as error:
        raise _Refusal(Reason.TIER, str(error)) from None


def _check_resources(ctx: Context, tx: Transaction, run: Run, spec: TaskSpec) -> None:
    for name in secret_store.missing(tx, run.tenant_id, spec.secrets):
        raise _Refusal(
            Reason.PLATFORM, f"The secret {name} is not set; run `midwatch secret set {name}`."
        )
    known = scheduler.known_hosts(ctx, tx)
    if not known or any(host.suits(spec.image, spec.memory) for host in known):
        return
    if all(host.seen_at < run.queued_at for host in known):  # The image may be only just built.
        raise Unavailable("No host suits this run so far; waiting for their next heartbeat.")
    if any(spec.image in host.images for host in known):
        lack = f"{format_size(spec.memory)} for sandboxes; lower the task's `memory`"
    else:
        lack = f"the image {spec.image}; the operator can add it with `midwatch image build`"
    raise _Refusal(Reason.PLATFORM, f"No host has {lack}.")


def _awaited_build(ctx: Context, tx: Transaction, run: Run, revision: Revision) -> str | None:
    build = environment_requests.awaited_by(ctx, tx, run, revision)
    if build and build.status is BuildStatus.FAILED:
        where = f" `midwatch deps {run.task} --log` shows the installer's output."
        message = f"{build.message}{'' if run.is_try else where}"
        raise _Refusal(Reason.DEPENDENCIES, message, Status.FAILED)
    return build.id if build else None


def _overlapping(tx: Transaction, run: Run, spec: TaskSpec) -> list[Run]:
    """The task's earlier runs that this one must not overlap. A manual run may overlap any."""
    if _waits_its_turn(run):
        return runs.admitted_of_task(tx, run)
    if run.trigger not in (Trigger.SCHEDULE, Trigger.AFTER):
        return []
    earlier = runs.overlapping(tx, run)
    one_waits = any(other.behind and not _waits_its_turn(other) for other in earlier)
    if earlier and (spec.overlap == "skip" or (spec.overlap == "queue" and one_waits)):
        state = "is already waiting" if one_waits else "was not over yet"
        raise _Refusal(Reason.OVERLAP, f"Run {earlier[-1].id} {state}.", Status.SKIPPED)
    return earlier


def _waits_its_turn(run: Run) -> bool:
    """No other run can stand in for it, so `overlap` does not apply."""
    if run.trigger is Trigger.AFTER:
        return run.waits_turn or bool(run.params)
    if run.trigger is Trigger.BACKFILL:
        return run.actor == audit_log.TEMPORAL  # Our own backfill keeps to its `parallel`.
    return run.has_event


def _apply_overlap(
    ctx: Context, tx: Transaction, run: Run, spec: TaskSpec, earlier: list[Run]
) -> Run:
    if spec.overlap == "replace" and not _waits_its_turn(run):
        replaced = Outcome(Status.CANCELLED, Reason.REPLACED, f"Run {run.id} took its place.")
        for other in filterfalse(_waits_its_turn, earlier):
            control.stop(ctx, tx, other, audit_log.SYSTEM, replaced)
        # A run that waited for a replaced one may now wait for this one.
        earlier = earlier and [other for other in runs.overlapping(tx, run) if not other.behind]
    return lifecycle.wait_behind(tx, run, earlier[-1]) if earlier else run


def _refuse(ctx: Context, tx: Transaction, run: Run, outcome: Outcome) -> None:
    if run.started_at:  # An earlier attempt ran, so the run has failed rather than been refused.
        outcome = Outcome(Status.FAILED, outcome.reason, outcome.message)
    close(ctx, tx, run, run.stop or outcome)


def _next_action(ctx: Context, tx: Transaction, run: Run) -> NextAction:
    if run.status not in OPEN:
        return ended(tx, run)
    if run.status is not Status.QUEUED and run.host_id:
        placement = Placement(run.current, run.host_id, ctx.settings.host_grace.total_seconds())
        return NextAction(run.id, f"Attempt {run.attempt} has a slot.", placement)
    if run.admitted_at is None and run.scheduled_for:
        delay = max(0, (run.scheduled_for - ctx.now()).total_seconds())
        return NextAction(run.id, f"Due at {format_time(run.scheduled_for)}.", sleep_seconds=delay)
    if run.awaited_build:
        return NextAction(run.id, f"Waits for its dependencies: `midwatch deps {run.task}`.")
    return NextAction(run.id, f"Waits for run {run.behind}." if run.behind else "Waits for a slot.")
