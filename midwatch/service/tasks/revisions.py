"""Applying, approving and removing tasks."""

import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.billing import tiers as tier_rules
from midwatch.model.dependencies import declaration
from midwatch.model.errors import Conflict, Invalid, OverLimit
from midwatch.model.llm.unmetered import budget_warnings
from midwatch.model.names import ONE_OFF_PREFIX, check_name
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.page import Page, page_of
from midwatch.model.runs.run import Outcome, Reason, Status, TaskView
from midwatch.model.schedules.cron import Schedule
from midwatch.model.skill import SkillFile, check_skill
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.validate import check_no_cycle, check_spec, digest_of, short_digest
from midwatch.records import tasks
from midwatch.records.database import Transaction
from midwatch.records.tasks import Revision, Task
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.dependencies import packages
from midwatch.service.environments import requests as environment_requests
from midwatch.service.notifications import outbox
from midwatch.service.runs import control, lifecycle
from midwatch.service.schedules import schedule_state
from midwatch.service.secrets import secret_store
from midwatch.service.tasks import images
from midwatch.service.workspaces import skills


@dataclass(frozen=True)
class TaskDraft:
    spec: TaskSpec
    skill: Sequence[SkillFile] | None = None


def apply(
    ctx: Context, caller: Caller, tenant_name: str, drafts: Mapping[str, TaskDraft]
) -> list[TaskView]:
    """Create or update these tasks, all or none. What was approved before keeps running."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    with ctx.db.read() as tx:  # Before any skill is stored.
        _check_count(ctx, tx, tenant, drafts)
    for name, draft in drafts.items():
        if check_name("task", name).startswith(ONE_OFF_PREFIX):
            raise Invalid(f"Names like {name} are reserved for one-off runs; choose another.")
        _check(ctx, tenant, name, draft)
    revisions = {name: _store(ctx, tenant, draft) for name, draft in drafts.items()}
    schedules = {name: Schedule.of(draft.spec) for name, draft in drafts.items()}
    # Other writers wait for this, so it takes a fixed number of statements for any number of tasks.
    with ctx.db.write(tenant.id) as tx:
        _check_count(ctx, tx, tenant, drafts)
        _check_links(tx, tenant, drafts)
        unapproved = _put(ctx, tx, tenant, caller, revisions, one_off=False)
        schedule_state.set_schedules(ctx, tx, tenant.id, {n: schedules[n] for n in unapproved})
    with ctx.db.read() as tx:
        views = [view(ctx, tx, tasks.named(tx, tenant.id, name)) for name in drafts]
    for each in views:  # This opens the secrets, which a listing should not do.
        draft = drafts[each["name"]]
        each["warnings"] += secret_store.misfits(ctx, tenant.id, draft.spec)
        each["warnings"] += declaration.hints(draft.spec, draft.skill or ())
    return views


def apply_one_off(
    ctx: Context, caller: Caller, tenant_name: str, spec: TaskSpec, *, approved: bool
) -> TaskView:
    """A task that `tasks` does not list. With `approved`, the caller approves exactly this."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE if approved else Right.WORK)
    if spec.schedule or spec.after:
        raise Invalid("A one-off task has no `schedule` or `after`; put it in a task file.")
    _check(ctx, tenant, "one-off", TaskDraft(spec))
    revision = _store(ctx, tenant, TaskDraft(spec))
    # Named by digest, it can be reviewed and then asked for again. One that is approved at once
    # gets a name of its own, so that no other request can use it.
    name = f"{ONE_OFF_PREFIX}{secrets.token_hex(5) if approved else short_digest(revision.digest)}"
    with ctx.db.write(tenant.id) as tx:
        _put(ctx, tx, tenant, caller, {name: revision}, one_off=True)
        if approved:
            _approve(ctx, tx, caller, tasks.named(tx, tenant.id, name))
        return view(ctx, tx, tasks.named(tx, tenant.id, name))


def approve(ctx: Context, caller: Caller, tenant_name: str, name: str, digest: str) -> TaskView:
    """Approve the newest revision, but only if it is the one that the caller saw."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE)
    with ctx.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        # The whole digest is required, because a collision on a short prefix can be forged.
        if digest.removeprefix("sha256:") != task.digest.removeprefix("sha256:"):
            raise Conflict(
                f"That is not the whole digest of the newest revision of {name}; "
                f"`midwatch review {name}` shows the revision and its digest."
            )
        if task.pending_digest:
            _approve(ctx, tx, caller, task)
    return get(ctx, caller, tenant_name, name)


def revoke(ctx: Context, caller: Caller, tenant_name: str, name: str) -> TaskView:
    """Withdraw approval, and stop the task's runs."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE)
    with ctx.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        tasks.withdraw_approval(tx, task)
        _withdrawn(ctx, tx, caller, task, "task.revoked")
    time.sleep(FRESHNESS)
    return get(ctx, caller, tenant_name, name)


def remove(ctx: Context, caller: Caller, tenant_name: str, name: str) -> None:
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    with ctx.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        if followers := tasks.following(tx, tenant.id, name):
            raise Conflict(f"{followers[0].name} runs after {name}; change or remove it first.")
        tasks.remove(tx, task)
        _withdrawn(ctx, tx, caller, task, "task.removed")


def listing(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None, limit: int
) -> Page[TaskView]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        found = tasks.of_tenant(tx, tenant.id, after or "", limit + 1)
        return page_of([view(ctx, tx, task) for task in found], limit, lambda task: task["name"])


def get(ctx: Context, caller: Caller, tenant_name: str, name: str) -> TaskView:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        return view(ctx, tx, tasks.named(tx, tenant.id, name))


def view(ctx: Context, tx: Transaction, task: Task) -> TaskView:
    spec = tasks.revision(tx, task.tenant_id, task.digest).spec
    secret_names = filter(None, (*spec.secrets, spec.dependencies.secret))
    warnings = [
        *outbox.channel_warnings(tx, task.tenant_id, spec),
        *images.warnings(ctx, tx, spec.image),
        *budget_warnings(spec),
        *(
            f"The secret {name} is not set; run `midwatch secret set {name}`."
            for name in secret_store.missing(tx, task.tenant_id, secret_names)
        ),
        *packages.warnings(tx, task),
    ]
    return {
        "name": task.name,
        "digest": task.digest,
        "approved_digest": task.approved_digest,
        "workspace": spec.workspace,
        "after": task.follows,
        **schedule_state.upcoming(tx, task, ctx.now()),
        "warnings": warnings,
    }


def _check(ctx: Context, tenant: Tenant, name: str, draft: TaskDraft) -> None:
    try:
        check_spec(draft.spec)
        check_skill(draft.skill or ())
        declaration.declare(draft.spec, draft.skill or ())
        tier_rules.check_task(tiers.tier_named(ctx, tenant.tier), draft.spec)
    except (Invalid, OverLimit) as error:
        raise type(error)(f"Task {name}: {error}") from None


def _store(ctx: Context, tenant: Tenant, draft: TaskDraft) -> Revision:
    skill = None if draft.skill is None else skills.store(ctx, tenant.id, draft.skill)
    declared = declaration.declare(draft.spec, draft.skill or ())
    key = declared.key if declared else None
    return Revision(digest_of(draft.spec, skill), draft.spec, skill, key)


def _check_count(ctx: Context, tx: Transaction, tenant: Tenant, names: Collection[str]) -> None:
    tier = tiers.tier_named(ctx, tenant.tier)
    if tier.max_tasks is not None:
        adding = len(names) - len(tasks.find_all(tx, tenant.id, names))
        tier_rules.check_task_count(tier, tasks.count(tx, tenant.id), adding)


def _put(
    ctx: Context,
    tx: Transaction,
    tenant: Tenant,
    caller: Caller,
    revisions: Mapping[str, Revision],
    *,
    one_off: bool,
) -> list[str]:
    """Returns the changed tasks that have no approval, so that their new revision is in force."""
    before = tasks.find_all(tx, tenant.id, revisions)
    changed = {
        n: r for n, r in revisions.items() if n not in before or before[n].digest != r.digest
    }
    for skill in {revision.skill for revision in changed.values()}:
        skills.require(tx, tenant.id, skill)
    if changed:
        tasks.put(tx, tenant.id, changed, ctx.now(), one_off=one_off)
        entries = (("task.applied", {"task": n, "digest": r.digest}) for n, r in changed.items())
        audit_log.record_many(ctx, tx, tenant.id, caller.actor, entries)
    return [name for name in changed if name not in before or not before[name].approved_digest]


def _check_links(tx: Transaction, tenant: Tenant, drafts: Mapping[str, TaskDraft]) -> None:
    def follows(name: str) -> str | None:
        if name in drafts:
            return drafts[name].spec.after
        task = tasks.find(tx, tenant.id, name)
        return tasks.revision(tx, tenant.id, task.digest).spec.after if task else None

    parents = {name: draft.spec.after for name, draft in drafts.items() if draft.spec.after}
    stored = tasks.find_all(tx, tenant.id, set(parents.values()) - drafts.keys())
    for name, parent in parents.items():
        if parent not in drafts and (parent not in stored or stored[parent].one_off):
            raise Invalid(f"{name} is to run after {parent}, which is not a task; apply that too.")
    check_no_cycle(follows, parents)


def _approve(ctx: Context, tx: Transaction, caller: Caller, task: Task) -> None:
    revision = tasks.revision(tx, task.tenant_id, task.digest)
    spec = revision.spec

    def follows(name: str) -> str | None:
        if name == task.name:
            return spec.after
        other = tasks.find(tx, task.tenant_id, name)
        return other.follows if other and other.approved_digest else None

    # The newest revisions have no cycle, but a mix of new and approved ones may.
    check_no_cycle(follows, [task.name])
    tasks.update(
        tx,
        task,
        approved_digest=task.digest,
        approved_by=caller.actor,
        approved_at=ctx.now(),
        follows=spec.after,
    )
    lifecycle.resize_queued(ctx, tx, task, spec)
    environment_requests.on_approval(ctx, tx, task.tenant_id, task.name, revision)
    detail = {"task": task.name, "digest": task.digest}
    audit_log.record(ctx, tx, task.tenant_id, caller.actor, "task.approved", detail)
    if not task.one_off:
        _update_schedule(ctx, tx, task)


def _withdrawn(ctx: Context, tx: Transaction, caller: Caller, task: Task, kind: str) -> None:
    detail = {"task": task.name, "digest": task.approved_digest}
    audit_log.record(ctx, tx, task.tenant_id, caller.actor, kind, detail)
    _update_schedule(ctx, tx, task)
    message = f"{caller.actor} {kind.removeprefix('task.')} the task."
    outcome = Outcome(Status.CANCELLED, Reason.REVOKED, message)
    control.stop_runs(ctx, tx, task.tenant_id, caller.actor, outcome, task=task.name)


def _update_schedule(ctx: Context, tx: Transaction, changed: Task) -> None:
    task = tasks.find(tx, changed.tenant_id, changed.name)
    schedule = Schedule.of(tasks.spec_in_force(tx, task)) if task else None
    schedule_state.set_schedules(ctx, tx, changed.tenant_id, {changed.name: schedule})
