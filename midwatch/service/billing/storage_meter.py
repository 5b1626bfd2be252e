"""How much of its tier a tenant has used, and the daily reading of its storage."""

from contextlib import suppress
from datetime import datetime

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.billing.ledger import STORAGE, Amounts, Event
from midwatch.model.billing.months import day_of, end_of, month_of
from midwatch.model.billing.usage import Allowance
from midwatch.model.errors import NotFound
from midwatch.model.units import format_money, format_time
from midwatch.records import tenants, totals
from midwatch.records.database import Transaction
from midwatch.records.ledger import has_event
from midwatch.records.storage_use import stored_bytes
from midwatch.service import access
from midwatch.service.billing import ledger, tiers
from midwatch.service.context import Context


def allowance(ctx: Context, caller: Caller, tenant_name: str) -> Allowance:
    tenant, month = access.tenant(ctx, caller, tenant_name, Right.USAGE), month_of(ctx.now())
    with ctx.db.read() as tx:
        used, stored = totals.used(tx, tenant.id, month), stored_bytes(tx, tenant.id)
    return {
        "tier": tiers.describe(tiers.tier_named(ctx, tenant.tier)),
        "month": month,
        "resets_at": format_time(end_of(month)),
        "runs": used.runs,
        "shared_model_cost_usd": format_money(used.shared_model_cost),
        "storage_bytes": stored,
    }


def read_storage(ctx: Context) -> None:
    """Periodic: record each tenant's first reading of the day, and warn those near their limit."""
    with ctx.db.read() as tx:
        due = [tenant.id for tenant in tenants.every(tx) if _is_due(ctx, tx, tenant)]
    for tenant_id in due:
        with suppress(NotFound), ctx.db.write(tenant_id) as tx:
            _record(ctx, tx, tenants.get(tx, tenant_id))


def _is_due(ctx: Context, tx: Transaction, tenant: Tenant) -> bool:
    stored, now = stored_bytes(tx, tenant.id), ctx.now()
    return stored > 0 and (
        not has_event(tx, _event_id(tenant, now))
        or ledger.unsent_warning(ctx, tx, tenant, month_of(now), "storage", stored) is not None
    )


def _record(ctx: Context, tx: Transaction, tenant: Tenant) -> None:
    now, stored = ledger.open_month(ctx, tx, tenant, ctx.now()), stored_bytes(tx, tenant.id)
    event = Event(
        id=_event_id(tenant, now),
        type=STORAGE,
        time=now,
        tenant_id=tenant.id,
        tenant=tenant.name,
        billing_id=tenant.billing_id,
        tier=tenant.tier,
        amounts=Amounts(peak_storage_bytes=stored),
    )
    ledger.record(ctx, tx, event)
    ledger.warn_near_limit(ctx, tx, tenant, month_of(now), "storage", stored)


def _event_id(tenant: Tenant, now: datetime) -> str:
    return f"storage-{tenant.id}-{day_of(now)}"
