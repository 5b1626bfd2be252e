"""Webhooks. A task's secret can start that task, and do nothing else."""

import hashlib
import secrets
from collections.abc import Mapping

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict
from midwatch.model.runs.run import Trigger
from midwatch.model.triggers import webhooks
from midwatch.model.triggers.webhooks import Webhook
from midwatch.records import retention, runs, tasks, tenants, triggers
from midwatch.records.database import Transaction
from midwatch.records.triggers import Hook
from midwatch.service import access, events
from midwatch.service.audit import audit_log
from midwatch.service.billing import quota
from midwatch.service.context import Context
from midwatch.service.runs import event_limits, lifecycle
from midwatch.service.runs.lifecycle import NewRun

PATH = "/hooks"


def reveal(ctx: Context, caller: Caller, tenant_name: str, name: str, *, rotate: bool) -> Webhook:
    """The task's URL and secret, which are made at the first call."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    with ctx.db.write(tenant.id) as tx:
        task = tasks.named(tx, tenant.id, name)
        digests = filter(None, (task.digest, task.approved_digest))
        if not any(tasks.revision(tx, tenant.id, each).spec.triggers.webhook for each in digests):
            raise Conflict(
                f"The task {name} has no webhook; add `triggers: {{webhook: true}}` to it, then "
                "apply and approve that."
            )
        hook = triggers.hook(tx, tenant_id=tenant.id, task=name)
        if hook is None or rotate:
            sealed = ctx.keyring.of(tenant.id).seal(_label(name), webhooks.new_secret().encode())
            hook = Hook(tenant.id, name, hook.id if hook else secrets.token_hex(16), sealed)
            triggers.put_hook(tx, hook)
        kind = "webhook.rotated" if rotate else "webhook.shown"
        audit_log.record(ctx, tx, tenant.id, caller.actor, kind, {"task": name})
    return {"url": f"{ctx.settings.link_base}{PATH}/{hook.id}", "secret": _secret(ctx, hook)}


def find(ctx: Context, hook_id: str) -> Hook | None:
    with ctx.db.read() as tx:
        return triggers.hook(tx, id=hook_id) if hook_id.isalnum() else None


def is_authentic(ctx: Context, hook: Hook, headers: Mapping[str, str], body: bytes) -> bool:
    return webhooks.is_authentic(_secret(ctx, hook), headers, body, ctx.now())


def start(ctx: Context, hook: Hook, delivery_id: str | None, body: bytes) -> str:
    """Queue a run for an authentic request, and give its id. A repeat gets the first one's."""
    key = delivery_id and f"webhook {hook.id} {hashlib.sha256(delivery_id.encode()).hexdigest()}"
    with ctx.db.write(hook.tenant_id) as tx:
        if key and (first := _run_of(tx, hook.tenant_id, key)):
            return first
        if not _is_approved(tx, hook):
            raise Conflict("The task's approved revision has no webhook; ask its owner.")
        tenant = tenants.get(tx, hook.tenant_id)
        event_limits.check(ctx, tx, tenant, body)
        quota.check_queue(ctx, tx, tenant, adding=1)
        new = NewRun(
            tenant.id,
            hook.task,
            Trigger.WEBHOOK,
            "webhook",
            request_key=key,
            waits_turn=True,
            has_event=True,
        )
        run = lifecycle.enqueue(ctx, tx, new)
        events.store(ctx, tx, run, body)
        return run.id


def _run_of(tx: Transaction, tenant_id: str, key: str) -> str | None:
    run = runs.find(tx, tenant_id=tenant_id, request_key=key)
    return run.id if run else retention.run_of_used_key(tx, tenant_id, key)


def _is_approved(tx: Transaction, hook: Hook) -> bool:
    task = tasks.find(tx, hook.tenant_id, hook.task)
    return bool(task and task.approved_digest and tasks.spec_in_force(tx, task).triggers.webhook)


def _secret(ctx: Context, hook: Hook) -> str:
    return ctx.keyring.of(hook.tenant_id).open(_label(hook.task), hook.sealed_secret).decode()


def _label(task: str) -> str:
    return f"webhook/{task}"
