"""`try`: reviewing and running a revision that is not applied, and what was learned from it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from zoneinfo import ZoneInfo

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Conflict, NotFound
from midwatch.model.files.scope import Scope
from midwatch.model.network.egress_log import MAX_ENTRIES
from midwatch.model.network.policy import LEARNED
from midwatch.model.pipelines.times import Calendar
from midwatch.model.review import comparison
from midwatch.model.review.comparison import Contents
from midwatch.model.review.types import Flag, TryReview
from midwatch.model.runs import learning
from midwatch.model.runs.run import Record, Trigger
from midwatch.model.runs.tries import Learned, TryOptions
from midwatch.model.schedules.cron import Schedule
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.validate import check_params, check_task_name
from midwatch.records import audit, runs, tasks, tries
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.billing import quota
from midwatch.service.context import Context
from midwatch.service.results.products import Products
from midwatch.service.runs import lifecycle, requests
from midwatch.service.runs.lifecycle import NewRun
from midwatch.service.tasks import revisions
from midwatch.service.tasks.revisions import TaskDraft
from midwatch.service.workspaces import skills
from midwatch.service.workspaces.store import Store


def review(
    ctx: Context, caller: Caller, tenant_name: str, name: str, draft: TaskDraft
) -> TryReview:
    """Compared with the caller's last try of the task, or else with its approved revision."""
    tenant, draft = _checked(ctx, caller, tenant_name, name, draft)
    with ctx.db.read() as tx:
        last = tries.latest(tx, tenant.id, name, caller.actor)
        task = tasks.find(tx, tenant.id, name)
    tried = _contents(ctx, tenant.id, last.digest if last else None)
    approved_digest = task.approved_digest if task else None
    new = Contents(draft.spec, draft.skill or ())
    old = tried or _contents(ctx, tenant.id, approved_digest)
    return {
        "task": name,
        "digest": draft.revision().digest,
        "last_try": last.id if last and tried else None,
        "approved_digest": approved_digest,
        "approved_by": None,
        "approved_at": None,
        "description": comparison.description(new),
        "sources": comparison.sources(new, old),
        "permissions": comparison.granted(new, old),
        "flags": _new_flags(new, tried),
    }


def start(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    name: str,
    draft: TaskDraft,
    options: TryOptions,
    *,
    params: Mapping[str, str],
    digest: str | None = None,
    for_time: str | None = None,
) -> Record:
    """The caller approves exactly this revision for one run. `digest` is the one that they saw."""
    tenant, draft = _checked(ctx, caller, tenant_name, name, draft)
    check_params(draft.spec, params)
    if digest not in (None, draft.revision().digest):
        raise Conflict(f"{name} has changed since it was shown; run `midwatch try {name}` again.")
    revision = revisions.store(ctx, tenant, draft)
    with ctx.db.write(tenant.id) as tx:
        quota.check_queue(ctx, tx, tenant, adding=1)
        skills.require(tx, tenant.id, revision.skill)
        tasks.add_revisions(tx, tenant.id, [revision], ctx.now())
        new = NewRun(tenant.id, name, Trigger.TRY, caller.actor, params=dict(params))
        if for_time is not None:
            new = _standing_for(ctx, tx, new, draft.spec, for_time)
        run = lifecycle.enqueue(ctx, tx, replace(new, digest=revision.digest, try_options=options))
        detail = {
            "task": name,
            "digest": revision.digest,
            "learn": options["learn"],
            "shell": options["shell"] is not None,
        }
        audit_log.record(ctx, tx, tenant.id, caller.actor, "task.tried", detail, run.id)
        return requests.record(tx, run)


def learned(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Learned:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        run = runs.named(tx, tenant.id, run_id)
        if run.digest is None:  # It was refused.
            return {"allow": [], "write": [], "unmetered": []}
        spec = tasks.revision(tx, tenant.id, run.digest).spec
        sent = list(_sent(tx, run, spec))
    premade = Scope(spec).folders_to_write()
    with Store(ctx, tenant.id) as store:
        changes = [c for c in Products(store, run).changes if c.before or c.path not in premade]
    return {
        "allow": learning.narrowest_allow(sent),
        "write": learning.narrowest_write(changes),
        "unmetered": learning.left_out(sent),
    }


def _standing_for(ctx: Context, tx: Transaction, new: NewRun, spec: TaskSpec, text: str) -> NewRun:
    """A task that runs after others has the due times of its roots, once it is applied."""
    if spec.after and tasks.find(tx, new.tenant_id, new.task):
        return requests.standing_for(ctx, tx, new, text)
    calendar = Calendar(tuple(filter(None, [Schedule.of(spec)])), ZoneInfo(spec.timezone or "UTC"))
    time = calendar.read(text)
    return replace(new, logical_time=time, logical_date=calendar.date_of(time))


def _sent(tx: Transaction, run: Run, spec: TaskSpec) -> Iterator[str]:
    """The run's requests, except those that `ask` or another key of the task let through."""
    rules = {LEARNED, *map(str.strip, spec.allow)}
    limit = sum(MAX_ENTRIES.values()) + run.attempt
    for entry, _ in audit.page(tx, run.tenant_id, limit=limit, run_id=run.id, kind="request"):
        detail = entry["detail"]
        for summary in detail.get("counts", ()):
            if summary.startswith("allowed: "):
                yield summary.removeprefix("allowed: ").partition(" with ")[0]
        if detail.get("decision") == "allowed" and detail.get("rule") in rules:
            yield detail["request"]


def _checked(
    ctx: Context, caller: Caller, tenant_name: str, name: str, draft: TaskDraft
) -> tuple[Tenant, TaskDraft]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE)
    check_task_name(name)
    revisions.check(ctx, tenant, name, draft)
    return tenant, revisions.fitted(ctx, tenant, draft)


def _contents(ctx: Context, tenant_id: str, digest: str | None) -> Contents | None:
    with suppress(NotFound):  # Its skill was pruned.
        return revisions.contents(ctx, tenant_id, digest) if digest else None
    return None


def _new_flags(new: Contents, tried: Contents | None) -> list[Flag]:
    """A flag whose line has only moved is not new."""
    seen = [flag | {"line": None} for flag in comparison.red_flags(tried)] if tried else []
    return [flag for flag in comparison.red_flags(new) if flag | {"line": None} not in seen]
