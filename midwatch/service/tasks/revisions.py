"""Applying, approving and removing tasks."""

import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.agent_presets import with_default_memory
from midwatch.model.billing import tiers as tier_rules
from midwatch.model.dependencies import declaration
from midwatch.model.errors import Conflict, Invalid, OverLimit
from midwatch.model.llm.unmetered import budget_warnings
from midwatch.model.names import ONE_OFF_PREFIX
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.page import Page, page_of
from midwatch.model.pipelines.graph import check_no_cycle
from midwatch.model.pipelines.times import check_joins
from midwatch.model.review import applying
from midwatch.model.review.comparison import Contents
from midwatch.model.runs.run import Outcome, Reason, Status, TaskView
from midwatch.model.schedules.cron import Schedule
from midwatch.model.skill import SkillFile, check_skill, skill_digest
from midwatch.model.task import TaskSpec, Triggers
from midwatch.model.taskfile.validate import (
    check_spec,
    check_task_name,
    digest_of,
    short_digest,
)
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
from midwatch.service.triggers import file_watches
from midwatch.service.workspaces import skills


@dataclass(frozen=True)
class TaskDraft:
    spec: TaskSpec
    skill: Sequence[SkillFile] | None = None

    def revision(self) -> Revision:
        skill = None if self.skill is None else skill_digest(self.skill)
        declared = declaration.declare(self.spec, self.skill or ())
        key = declared.key if declared else None
        return Revision(digest_of(self.spec, skill), self.spec, skill, key)


class _RollBack(Exception):
    """Ends the transaction of a dry run."""


def apply(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    drafts: Mapping[str, TaskDraft],
    *,
    source: str | None = None,
    prune: bool = False,
    dry_run: bool = False,
) -> list[TaskView]:
    """Create or update these tasks, all or none. What was approved before keeps running.

    `prune` removes the other tasks that were last applied from `source`. A dry run does the same
    work and rolls it back, so it meets the same errors.
    """
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    if prune and source is None:
        raise Invalid("Pruning needs to know which file the tasks are from; give `source`.")
    with ctx.db.read() as tx:  # Before any skill is stored.
        stale = _stale(tx, tenant, source, drafts) if prune else []
        _check_count(ctx, tx, tenant, drafts, removing=len(stale))
    drafts = {name: fitted(ctx, tenant, draft) for name, draft in drafts.items()}
    for name, draft in drafts.items():
        check_task_name(name)
        check(ctx, tenant, name, draft)
    _check_joins(ctx, tenant, drafts)
    revisions = {n: d.revision() if dry_run else store(ctx, tenant, d) for n, d in drafts.items()}
    schedules = {name: Schedule.of(draft.spec) for name, draft in drafts.items()}
    # Other writers wait for this, so it takes a fixed number of statements for any number of tasks.
    with suppress(_RollBack), ctx.db.write(tenant.id) as tx:
        before = tasks.find_all(tx, tenant.id, drafts)
        stale = _stale(tx, tenant, source, drafts) if prune else []
        removed = [applying.removed(view(ctx, tx, task)) for task in stale]
        for task in stale:
            tasks.remove(tx, task)
        _check_count(ctx, tx, tenant, drafts)
        _check_links(tx, tenant, drafts)
        unapproved = _put(ctx, tx, tenant, caller, revisions, one_off=False, stored=not dry_run)
        tasks.set_source(tx, tenant.id, drafts, source)
        schedule_state.set_schedules(ctx, tx, tenant.id, {n: schedules[n] for n in unapproved})
        for task in stale:
            _check_no_follower(tx, task, "approve a change to it, or remove it, before you prune")
            _withdrawn(ctx, tx, caller, task, "task.removed")
        if dry_run:
            views = [view(ctx, tx, tasks.named(tx, tenant.id, name)) for name in drafts]
            raise _RollBack
    if not dry_run:
        with ctx.db.read() as tx:
            views = [view(ctx, tx, tasks.named(tx, tenant.id, name)) for name in drafts]
    applied = [
        _applied(ctx, tenant, each, drafts[each["name"]], before.get(each["name"]), dry_run)
        for each in views
    ]
    return applied + removed


def apply_one_off(
    ctx: Context, caller: Caller, tenant_name: str, spec: TaskSpec, *, approved: bool
) -> TaskView:
    """A task that `tasks` does not list. With `approved`, the caller approves exactly this."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.APPROVE if approved else Right.WORK)
    if spec.schedule or spec.after or spec.triggers != Triggers():
        raise Invalid("A one-off task has no `schedule`, `after` or `triggers`; use a task file.")
    check(ctx, tenant, "one-off", TaskDraft(spec))
    revision = store(ctx, tenant, TaskDraft(spec))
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
        given, newest = digest.removeprefix("sha256:"), task.digest.removeprefix("sha256:")
        if given != newest:
            cause = (
                f"{name} has changed, and that is not its newest revision"
                if len(given) == len(newest)
                else f"That is not the whole digest of the newest revision of {name}"
            )
            raise Conflict(f"{cause}; `midwatch review {name}` shows the newest and its digest.")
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
        _check_no_follower(tx, task, "change or remove it first")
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
        "after": task.parents if len(task.parents) > 1 else task.follows,
        "source": task.source,
        **schedule_state.upcoming(tx, task, ctx.now()),  # type: ignore[typeddict-item]
        "warnings": warnings,
    }


def check(ctx: Context, tenant: Tenant, name: str, draft: TaskDraft) -> None:
    try:
        check_spec(draft.spec)
        check_skill(draft.skill or ())
        declaration.declare(draft.spec, draft.skill or ())
        tier_rules.check_task(tiers.tier_named(ctx, tenant.tier), fitted(ctx, tenant, draft).spec)
    except (Invalid, OverLimit) as error:
        raise type(error)(f"Task {name}: {error}") from None


def store(ctx: Context, tenant: Tenant, draft: TaskDraft) -> Revision:
    if draft.skill is not None:
        skills.store(ctx, tenant.id, draft.skill)
    return fitted(ctx, tenant, draft).revision()


def contents(ctx: Context, tenant_id: str, digest: str) -> Contents:
    with ctx.db.read() as tx:
        revision = tasks.revision(tx, tenant_id, digest)
    return Contents(revision.spec, skills.load(ctx, tenant_id, revision.skill))


def fitted(ctx: Context, tenant: Tenant, draft: TaskDraft) -> TaskDraft:
    """With the memory of an agent preset lowered to what the tier allows."""
    limit = tiers.tier_named(ctx, tenant.tier).max_memory if draft.spec.agent else None
    if limit is None or draft.spec.memory <= limit:
        return draft
    return TaskDraft(with_default_memory(draft.spec), draft.skill)


def _applied(
    ctx: Context, tenant: Tenant, task: TaskView, draft: TaskDraft, old: Task | None, compare: bool
) -> TaskView:
    # This opens the secrets, which a listing should not do.
    task["warnings"] += secret_store.misfits(ctx, tenant.id, draft.spec)
    task["warnings"] += declaration.hints(draft.spec, draft.skill or ())
    if old is None or old.digest == task["digest"]:
        return {**task, "action": "unchanged" if old else "created", "differences": []}
    new = Contents(draft.spec, draft.skill or ())
    found = applying.differences(new, contents(ctx, tenant.id, old.digest)) if compare else []
    return {**task, "action": "updated", "differences": found}


def _stale(
    tx: Transaction, tenant: Tenant, source: str | None, kept: Collection[str]
) -> list[Task]:
    return [t for t in tasks.of_tenant(tx, tenant.id) if t.source == source and t.name not in kept]


def _check_no_follower(tx: Transaction, task: Task, remedy: str) -> None:
    if followers := tasks.graph(tx, task.tenant_id).followers(task.name):
        raise Conflict(f"{followers[0]} runs after {task.name}; {remedy}.")


def _check_count(
    ctx: Context, tx: Transaction, tenant: Tenant, names: Collection[str], removing: int = 0
) -> None:
    tier = tiers.tier_named(ctx, tenant.tier)
    if tier.max_tasks is not None:
        adding = len(names) - len(tasks.find_all(tx, tenant.id, names))
        tier_rules.check_task_count(tier, tasks.count(tx, tenant.id) - removing, adding)


def _put(
    ctx: Context,
    tx: Transaction,
    tenant: Tenant,
    caller: Caller,
    revisions: Mapping[str, Revision],
    *,
    one_off: bool,
    stored: bool = True,
) -> list[str]:
    """Returns the changed tasks that have no approval, so that their new revision is in force."""
    before = tasks.find_all(tx, tenant.id, revisions)
    changed = {
        n: r for n, r in revisions.items() if n not in before or before[n].digest != r.digest
    }
    for skill in {revision.skill for revision in changed.values() if stored}:
        skills.require(tx, tenant.id, skill)
    if changed:
        tasks.put(tx, tenant.id, changed, ctx.now(), one_off=one_off)
        entries = (("task.applied", {"task": n, "digest": r.digest}) for n, r in changed.items())
        audit_log.record_many(ctx, tx, tenant.id, caller.actor, entries)
    return [name for name in changed if name not in before or not before[name].approved_digest]


def _check_links(tx: Transaction, tenant: Tenant, drafts: Mapping[str, TaskDraft]) -> None:
    followers = [name for name, draft in drafts.items() if draft.spec.after]
    parents = {parent: name for name in followers for parent in drafts[name].spec.parents}
    stored = tasks.find_all(tx, tenant.id, parents.keys() - drafts.keys())
    for parent, name in parents.items():
        if parent not in drafts and (parent not in stored or stored[parent].one_off):
            raise Invalid(f"{name} is to run after {parent}, which is not a task; apply that too.")
    check_no_cycle(lambda name: _newest(tx, tenant, drafts, name).parents, followers)


def _check_joins(ctx: Context, tenant: Tenant, drafts: Mapping[str, TaskDraft]) -> None:
    """Comparing schedules can take a second, so this is not part of the write transaction."""
    with ctx.db.read() as tx:
        links = {name: draft.spec.parents for name, draft in drafts.items()}
        graph = tasks.graph(tx, tenant.id).with_links(links)
        check_joins(graph, drafts, cache(partial(_newest, tx, tenant, drafts)), ctx.now())


def _newest(
    tx: Transaction, tenant: Tenant, drafts: Mapping[str, TaskDraft], name: str
) -> TaskSpec:
    """A task that does not exist counts as one with no keys."""
    if name in drafts:
        return drafts[name].spec
    task = tasks.find(tx, tenant.id, name)
    return tasks.revision(tx, tenant.id, task.digest).spec if task else TaskSpec(command="")


def _approve(ctx: Context, tx: Transaction, caller: Caller, task: Task) -> None:
    revision = tasks.revision(tx, task.tenant_id, task.digest)
    spec = revision.spec

    def parents(name: str) -> Sequence[str]:
        if name == task.name:
            return spec.parents
        other = tasks.find(tx, task.tenant_id, name)
        return other.parents if other and other.approved_digest else ()

    for parent in spec.parents:
        tasks.named(tx, task.tenant_id, parent)  # It may have been removed since `apply`.
    # The newest revisions have no cycle, but a mix of new and approved ones may.
    check_no_cycle(parents, [task.name])
    tasks.update(
        tx,
        task,
        approved_digest=task.digest,
        approved_by=caller.actor,
        approved_at=ctx.now(),
        follows=tasks.follows_of(spec),
    )
    lifecycle.resize_queued(ctx, tx, task, spec)
    file_watches.update(tx, task, spec)
    environment_requests.on_approval(ctx, tx, task.tenant_id, task.name, revision)
    detail = {"task": task.name, "digest": task.digest}
    audit_log.record(ctx, tx, task.tenant_id, caller.actor, "task.approved", detail)
    if not task.one_off:
        _update_schedule(ctx, tx, task)


def _withdrawn(ctx: Context, tx: Transaction, caller: Caller, task: Task, kind: str) -> None:
    detail = {"task": task.name, "digest": task.approved_digest}
    audit_log.record(ctx, tx, task.tenant_id, caller.actor, kind, detail)
    _update_schedule(ctx, tx, task)
    file_watches.update(tx, task, None)
    message = f"{caller.actor} {kind.removeprefix('task.')} the task."
    outcome = Outcome(Status.CANCELLED, Reason.REVOKED, message)
    control.stop_runs(ctx, tx, task.tenant_id, caller.actor, outcome, task=task.name)


def _update_schedule(ctx: Context, tx: Transaction, changed: Task) -> None:
    task = tasks.find(tx, changed.tenant_id, changed.name)
    schedule = Schedule.of(tasks.spec_in_force(tx, task)) if task else None
    schedule_state.set_schedules(ctx, tx, changed.tenant_id, {changed.name: schedule})
