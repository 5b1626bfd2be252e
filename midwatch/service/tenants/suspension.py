"""Suspending, resuming and removing a tenant."""

import time

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Conflict
from midwatch.model.names import DEFAULT_TENANT
from midwatch.model.runs.run import Outcome, Reason, Status
from midwatch.records import keys, runs, tenants
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.runs import control
from midwatch.service.tenants.accounts import change
from midwatch.service.workspaces import protected

_STOP_TIMEOUT_SECONDS = 60


def suspend(ctx: Context, caller: Caller, name: str) -> Tenant:
    """Stop its runs and refuse new ones. Its keys still work, so it can still read its files."""
    tenant = access.tenant(ctx, caller, name, Right.OPERATE)
    if not tenant.suspended:
        tenant = change(ctx, caller, tenant, suspended=True)
    outcome = Outcome(Status.CANCELLED, Reason.REVOKED, "The operator suspended the tenant.")
    with ctx.db.write(tenant.id) as tx:
        control.stop_runs(ctx, tx, tenant.id, caller.actor, outcome)
    return tenant


def resume(ctx: Context, caller: Caller, name: str) -> Tenant:
    tenant = access.tenant(ctx, caller, name, Right.OPERATE)
    return change(ctx, caller, tenant, suspended=False) if tenant.suspended else tenant


def remove(ctx: Context, caller: Caller, name: str) -> Tenant:
    """Erase everything but its usage. If this is interrupted, it can be repeated."""
    if access.tenant(ctx, caller, name, Right.OPERATE).name == DEFAULT_TENANT:
        raise Conflict(
            f"The tenant {DEFAULT_TENANT} holds the installation's own audit log, so it stays; "
            "suspend it instead."
        )
    tenant = suspend(ctx, caller, name)
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    # A run is billed when it settles, so its row must last until then.
    while not _remove_keys_if_idle(ctx, tenant):
        if time.monotonic() > deadline:
            raise Conflict(
                f"{tenant.name} is suspended, but some of its runs have not ended yet; "
                "try again when `midwatch runs` shows that they have."
            )
        time.sleep(0.25)
    protected.erase(ctx, tenant.id)
    with ctx.db.write(tenant.id) as tx:
        tenants.remove(tx, tenant.id)
    home = access.tenant(ctx, caller, DEFAULT_TENANT, Right.OPERATE)
    with ctx.db.write(home.id) as tx:
        detail = {"name": tenant.name, "id": tenant.id}
        audit_log.record(ctx, tx, home.id, caller.actor, "tenant.removed", detail)
    return tenant


def _remove_keys_if_idle(ctx: Context, tenant: Tenant) -> bool:
    with ctx.db.write(tenant.id) as tx:
        if not tenants.get(tx, tenant.id).suspended:
            raise Conflict(f"Someone resumed {tenant.name} meanwhile; remove it again if need be.")
        if runs.open_of(tx, tenant.id):
            return False
        keys.remove_all(tx, tenant.id)
        return True
