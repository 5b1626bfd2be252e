"""Routes: tenants, tiers and keys."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit, StrictBody
from midwatch.model.access import Role
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.tenants import KeyInfo, NewKey, TenantInfo, TierInfo
from midwatch.service.billing import tiers
from midwatch.service.tenants import accounts, api_keys, suspension

router = APIRouter(tags=["tenants"])


class TenantRequest(StrictBody):
    name: str
    tier: str
    billing_id: str | None = None


class TierRequest(StrictBody):
    tier: str


class BillingIdRequest(StrictBody):
    billing_id: str | None


class KeyRequest(StrictBody):
    role: Role
    label: str | None = None


@router.post("/v1/tenants", status_code=201)
def create_tenant(ctx: ContextDep, caller: CallerDep, body: TenantRequest) -> TenantInfo:
    return accounts.describe(accounts.create(ctx, caller, body.name, body.tier, body.billing_id))


@router.get("/v1/tenants")
def list_tenants(
    ctx: ContextDep, caller: CallerDep, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[TenantInfo]:
    return accounts.page(ctx, caller, after, limit)


@router.put(f"{TENANT}/tier")
def set_tier(ctx: ContextDep, caller: CallerDep, tenant: str, body: TierRequest) -> TenantInfo:
    """The new tier applies from the next run."""
    return accounts.describe(accounts.set_tier(ctx, caller, tenant, body.tier))


@router.put(f"{TENANT}/billing-id")
def set_billing_id(
    ctx: ContextDep, caller: CallerDep, tenant: str, body: BillingIdRequest
) -> TenantInfo:
    return accounts.describe(accounts.set_billing_id(ctx, caller, tenant, body.billing_id))


@router.post(f"{TENANT}/suspend")
def suspend_tenant(ctx: ContextDep, caller: CallerDep, tenant: str) -> TenantInfo:
    """Cancel its runs, and refuse new ones until it is resumed."""
    return accounts.describe(suspension.suspend(ctx, caller, tenant))


@router.post(f"{TENANT}/resume")
def resume_tenant(ctx: ContextDep, caller: CallerDep, tenant: str) -> TenantInfo:
    return accounts.describe(suspension.resume(ctx, caller, tenant))


@router.delete(TENANT)
def remove_tenant(ctx: ContextDep, caller: CallerDep, tenant: str) -> TenantInfo:
    """Cancel its runs, then permanently erase everything but its usage."""
    return accounts.describe(suspension.remove(ctx, caller, tenant))


@router.get("/v1/tiers")
def list_tiers(
    ctx: ContextDep, caller: CallerDep, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[TierInfo]:
    return tiers.page(ctx, caller, after, limit)


@router.post(f"{TENANT}/keys", status_code=201)
def create_tenant_key(ctx: ContextDep, caller: CallerDep, tenant: str, body: KeyRequest) -> NewKey:
    """A key with the role owner or developer. It is shown only once."""
    return api_keys.create(ctx, caller, tenant, body.role, body.label)


@router.get(f"{TENANT}/keys")
def list_tenant_keys(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[KeyInfo]:
    return api_keys.page(ctx, caller, tenant, after, limit)


@router.post("/v1/keys", status_code=201)
def create_key(ctx: ContextDep, caller: CallerDep, body: KeyRequest) -> NewKey:
    """A key with the role operator or billing, which span all tenants. It is shown only once."""
    return api_keys.create(ctx, caller, None, body.role, body.label)


@router.get("/v1/keys")
def list_keys(
    ctx: ContextDep, caller: CallerDep, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[KeyInfo]:
    return api_keys.page(ctx, caller, None, after, limit)


@router.delete("/v1/keys/{key_id}")
def revoke_key(ctx: ContextDep, caller: CallerDep, key_id: str) -> KeyInfo:
    """An owner revokes its tenant's keys, and an operator any."""
    return api_keys.revoke(ctx, caller, key_id)
