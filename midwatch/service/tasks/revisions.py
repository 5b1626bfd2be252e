"""Applying, approving and removing tasks."""

import secrets as random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.billing import tiers as tier_rules
from midwatch.model.errors import Conflict, Invalid, OverLimit
from midwatch.model.names import ONE_OFF_PREFIX, check_name
from midwatch.model.network.lease import FRESHNESS
from midwatch.model.page import Page, page_of
from midwatch.model.runs.run import Outcome, Reason, Status, TaskView
from midwatch.model.skill import SkillFile, check_skill
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.validate import check_order, check_spec, digest_of, short
from midwatch.records import tasks
from midwatch.records.database import Transaction
from midwatch.records.tasks import Revision, Task
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.billing import tiers
from midwatch.service.context import Site
from midwatch.service.notifications import outbox
from midwatch.service.runs import control, scheduler
from midwatch.service.schedules import schedule_state
from midwatch.service.secrets import secret_store
from midwatch.service.workspaces import skills


@dataclass(frozen=True)
class Draft:
    spec: TaskSpec
    skill: Sequence[SkillFile] | None = None


def apply(
    site: Site, caller: Caller, tenant_name: str, drafts: Mapping[str, Draft]
) -> list[TaskView]:
    """Create or update these tasks, all or none. What was approved before keeps running."""
    tenant = access.tenant(site, caller, tenant_name, Right.WORK)
    for name, draft in drafts.items():
        if check_name("task", name).startswith(ONE_OFF_PREFIX):
            raise Invalid(f"Names like {name} are kept for one-off runs; choose another.")
        _check(site, tenant, name, draft)
    revisions = {name: _store(site, tenant, draft) for name, draft in drafts.items()}
    with site.db.write(tenant.id) as tx:
        for name, revision in revisions.items():
            _put(site, tx, tenant, caller, name, revision, one_off=False)
        _check_links(tx, tenant, [name for name in drafts if drafts[name].spec.after])
    schedule_state.reconcile(site, tenant.id)
    with site.db.read() as tx:
        return [view(site, tx, tasks.named(tx, tenant.id, name)) for name in drafts]


def apply_one_off(
    site: Site, caller: Caller, tenant_name: str, spec: TaskSpec, *, approved: bool
) -> TaskView:
    """A task that `tasks` does not list. With `approved`, the caller approves exactly this."""
    tenant = access.tenant(site, caller, tenant_name, Right.APPROVE if approved else Right.WORK)
    if spec.schedule or spec.after:
        raise Invalid("A one-off task has no `schedule` or `after`; put it in a task file.")
    _check(site, tenant, "one-off", Draft(spec))
    revision = _store(site, tenant, Draft(spec))
    # Named by digest, it can be reviewed and then asked for again. An approval on the spot gets a
    # name of its own, so that no other request can spend it.
    name = f"{ONE_OFF_PREFIX}{random.token_hex(5) if approved else short(revision.digest)}"
    with site.db.write(tenant.id) as tx:
        _put(site, tx, tenant, caller, name, revision, one_off=True)
        if approved:
            _approve(site, tx, caller, tasks.named(tx, tenant.id, name))
        return view(site, tx, tasks.named(tx, tenant.id, name))


def approve(site: Site, caller: Caller, tenant_name: str, name: str, digest: str) -> TaskView:
    """Approve the newest revision, but only if it is the one that the caller saw."""
    tenant = access.tenant(site, caller, tenant_name, Right.APPROVE)
    with site.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        # Only whole: a prefix short enough to type is short enough to forge.
        if digest.removeprefix("sha256:") != task.digest.removeprefix("sha256:"):
            raise Conflict(
                f"That is not the whole digest of the newest revision of {name}; "
                f"`midwatch review {name}` shows the revision and its digest."
            )
        if task.pending_digest:
            _approve(site, tx, caller, task)
    return _changed(site, tenant, name)


def revoke(site: Site, caller: Caller, tenant_name: str, name: str) -> TaskView:
    """Withdraw approval, and end the runs that rest on it."""
    tenant = access.tenant(site, caller, tenant_name, Right.APPROVE)
    with site.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        tasks.withdraw_approval(tx, task)
        _withdrawn(site, tx, caller, task, "task.revoked")
    scheduler.follow_up(site)
    time.sleep(FRESHNESS)
    return _changed(site, tenant, name)


def remove(site: Site, caller: Caller, tenant_name: str, name: str) -> None:
    tenant = access.tenant(site, caller, tenant_name, Right.WORK)
    with site.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        if followers := tasks.following(tx, tenant.id, name):
            raise Conflict(f"{followers[0].name} runs after {name}; change or remove it first.")
        tasks.remove(tx, task)
        _withdrawn(site, tx, caller, task, "task.removed")
    scheduler.follow_up(site)
    schedule_state.reconcile(site, tenant.id)


def listing(
    site: Site, caller: Caller, tenant_name: str, after: str | None, limit: int
) -> Page[TaskView]:
    tenant = access.tenant(site, caller, tenant_name, Right.READ)
    with site.db.read() as tx:
        found = tasks.of_tenant(tx, tenant.id, after or "", limit + 1)
        return page_of([view(site, tx, task) for task in found], limit, lambda task: task["name"])


def get(site: Site, caller: Caller, tenant_name: str, name: str) -> TaskView:
    tenant = access.tenant(site, caller, tenant_name, Right.READ)
    with site.db.read() as tx:
        return view(site, tx, tasks.named(tx, tenant.id, name))


def view(site: Site, tx: Transaction, task: Task) -> TaskView:
    spec = tasks.revision(tx, task.tenant_id, task.digest).spec
    warnings = [
        *outbox.channel_warnings(tx, task.tenant_id, spec),
        *(
            f"The secret {name} is not set; run `midwatch secret set {name}`."
            for name in secret_store.missing(tx, task.tenant_id, spec.secrets)
        ),
    ]
    return {
        "name": task.name,
        "digest": task.digest,
        "approved_digest": task.approved_digest,
        "workspace": spec.workspace,
        "after": task.follows,
        **schedule_state.upcoming(tx, task, site.now()),
        "warnings": warnings,
    }


def _check(site: Site, tenant: Tenant, name: str, draft: Draft) -> None:
    try:
        check_spec(draft.spec)
        check_skill(draft.skill or ())
        tier_rules.check_task(tiers.tier_named(site, tenant.tier), draft.spec)
    except (Invalid, OverLimit) as error:
        raise type(error)(f"Task {name}: {error}") from None


def _store(site: Site, tenant: Tenant, draft: Draft) -> Revision:
    skill = None if draft.skill is None else skills.store(site, tenant.id, draft.skill)
    return Revision(digest_of(draft.spec, skill), draft.spec, skill)


def _put(
    site: Site,
    tx: Transaction,
    tenant: Tenant,
    caller: Caller,
    name: str,
    revision: Revision,
    *,
    one_off: bool,
) -> None:
    before = tasks.find(tx, tenant.id, name)
    if before is None or before.digest != revision.digest:
        tasks.put(tx, tenant.id, name, revision, site.now(), one_off=one_off)
        if before is None or before.approved_digest is None:
            # So that it leaves a refusal each time that it would have run, and not a silence.
            tasks.update(tx, tasks.named(tx, tenant.id, name), follows=revision.spec.after)
        detail = {"task": name, "digest": revision.digest}
        audit_log.record(site, tx, tenant.id, caller.actor, "task.applied", detail)
        if not one_off:
            schedule_state.mark(tx, tenant.id, name, site.now())


def _check_links(tx: Transaction, tenant: Tenant, names: Sequence[str]) -> None:
    @cache
    def follows(name: str) -> str | None:
        task = tasks.find(tx, tenant.id, name)
        return tasks.revision(tx, tenant.id, task.digest).spec.after if task else None

    for name in names:
        before = tasks.find(tx, tenant.id, follows(name) or "")
        if before is None or before.one_off:
            raise Invalid(
                f"{name} is to run after {follows(name)}, which is no task; apply that too."
            )
    check_order(follows, names)


def _approve(site: Site, tx: Transaction, caller: Caller, task: Task) -> None:
    after = tasks.revision(tx, task.tenant_id, task.digest).spec.after

    def follows(name: str) -> str | None:
        if name == task.name:
            return after
        other = tasks.find(tx, task.tenant_id, name)
        return other.follows if other and other.approved_digest else None

    # The newest revisions have no circle, but a mix of new and approved ones may.
    check_order(follows, [task.name])
    tasks.update(
        tx,
        task,
        approved_digest=task.digest,
        approved_by=caller.actor,
        approved_at=site.now(),
        follows=after,
    )
    detail = {"task": task.name, "digest": task.digest}
    audit_log.record(site, tx, task.tenant_id, caller.actor, "task.approved", detail)
    if not task.one_off:
        schedule_state.mark(tx, task.tenant_id, task.name, site.now())


def _withdrawn(site: Site, tx: Transaction, caller: Caller, task: Task, kind: str) -> None:
    detail = {"task": task.name, "digest": task.approved_digest}
    audit_log.record(site, tx, task.tenant_id, caller.actor, kind, detail)
    schedule_state.mark(tx, task.tenant_id, task.name, site.now())
    message = f"{caller.actor} {kind.removeprefix('task.')} the task."
    outcome = Outcome(Status.CANCELLED, Reason.REVOKED, message)
    control.stop_runs(site, tx, task.tenant_id, caller.actor, outcome, task=task.name)


def _changed(site: Site, tenant: Tenant, name: str) -> TaskView:
    schedule_state.reconcile(site, tenant.id)
    with site.db.read() as tx:
        return view(site, tx, tasks.named(tx, tenant.id, name))
