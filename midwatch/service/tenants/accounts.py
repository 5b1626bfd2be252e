"""Creating tenants, and changing their tier and billing id."""

import re
import secrets
from contextlib import suppress

from midwatch.model.access import Caller, Right, Role, Tenant
from midwatch.model.errors import Conflict, Invalid
from midwatch.model.names import DEFAULT_TENANT, check_name
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.tenants import TenantInfo
from midwatch.records import tenants
from midwatch.records.keys import live_operators
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.billing import ledger, tiers
from midwatch.service.context import Context
from midwatch.service.tenants import api_keys

_BILLING_ID = re.compile(r"[!-~]{1,255}")


def bootstrap(ctx: Context) -> str | None:
    """Make the tenant `default` if it is missing, and an operator key if there is none."""
    tiers.load(ctx.settings)  # Report an invalid tiers file now, not at the first run.
    with suppress(Conflict):
        _add(ctx, api_keys.INSTALLATION, DEFAULT_TENANT, "power", None)
    with ctx.db.read() as tx:
        if live_operators(tx):
            return None
    return new_operator_key(ctx)


def new_operator_key(ctx: Context) -> str:
    """Restores access for someone on the server who has lost their key."""
    return api_keys.create(ctx, api_keys.INSTALLATION, None, Role.OPERATOR)["key"]


def create(
    ctx: Context, caller: Caller, name: str, tier: str, billing_id: str | None = None
) -> Tenant:
    caller.require(Right.OPERATE)
    check_name("tenant", name)
    return _add(ctx, caller, name, tiers.check_offered(ctx, tier), _checked(billing_id))


def page(
    ctx: Context, caller: Caller, after: str | None = None, limit: int = PAGE_SIZE
) -> Page[TenantInfo]:
    caller.require(Right.OPERATE)
    with ctx.db.read() as tx:
        found = tenants.every(tx, after or "", limit + 1)
    return page_of([describe(tenant) for tenant in found], limit, lambda tenant: tenant["name"])


def set_tier(ctx: Context, caller: Caller, name: str, tier: str) -> Tenant:
    """Runs that are already admitted keep the tier that they had."""
    tenant = access.tenant(ctx, caller, name, Right.OPERATE)
    return change(ctx, caller, tenant, tier=tiers.check_offered(ctx, tier))


def set_billing_id(ctx: Context, caller: Caller, name: str, billing_id: str | None) -> Tenant:
    tenant = access.tenant(ctx, caller, name, Right.OPERATE)
    return change(ctx, caller, tenant, billing_id=_checked(billing_id))


def change(ctx: Context, caller: Caller, tenant: Tenant, **values: str | bool | None) -> Tenant:
    with ctx.db.write(tenant.id) as tx:
        changed = tenants.update(tx, tenant.id, **values)
        ledger.refresh_open_month(ctx, tx, changed)
        audit_log.record(ctx, tx, tenant.id, caller.actor, "tenant.changed", values)
    return changed


def describe(tenant: Tenant) -> TenantInfo:
    return {
        "id": tenant.id,
        "name": tenant.name,
        "tier": tenant.tier,
        "billing_id": tenant.billing_id,
        "suspended": tenant.suspended,
    }


def _add(ctx: Context, caller: Caller, name: str, tier: str, billing_id: str | None) -> Tenant:
    taken = Conflict(f"There is a tenant {name} already; choose another name.")
    with ctx.db.read() as tx:
        if tenants.find(tx, name):
            raise taken
    tenant = Tenant(secrets.token_hex(8), name, tier, billing_id)
    # The data key comes first, so that no crash leaves a tenant without one.
    ctx.keyring.create(tenant.id, name)
    with ctx.db.write(tenant.id) as tx:
        if tenants.insert(tx, tenant, ctx.now()):
            ledger.refresh_open_month(ctx, tx, tenant)
            detail = {"name": name, "tier": tier, "billing_id": billing_id}
            audit_log.record(ctx, tx, tenant.id, caller.actor, "tenant.created", detail)
            return tenant
    ctx.keyring.destroy(tenant.id)
    raise taken


def _checked(billing_id: str | None) -> str | None:
    if billing_id is not None and not _BILLING_ID.fullmatch(billing_id):
        raise Invalid(
            f"{billing_id[:80]!r} is not a billing id; give the customer's id in the billing "
            "system, up to 255 ASCII characters with no space."
        )
    return billing_id
