"""The monthly limits of a tier.

What a tenant has used is its totals plus its admitted runs that have not settled. So an admitted
run's row is the reservation, and there is no counter that a crash could leave wrong.
"""

from datetime import datetime
from decimal import Decimal

from midwatch.model.access import Tenant
from midwatch.model.billing.months import month_of
from midwatch.model.billing.quota import out_of_runs
from midwatch.model.errors import OverLimit
from midwatch.model.units import pluralize
from midwatch.records import queue, tenants, totals
from midwatch.records.database import Transaction
from midwatch.service.billing import ledger
from midwatch.service.billing.tiers import tier_named
from midwatch.service.context import Context


def reserve(ctx: Context, tx: Transaction, tenant: Tenant, now: datetime) -> datetime:
    """Reserve quota for one run. The caller stores the result as its `admitted_at`, in `tx`."""
    admitted_at = ledger.open_month(ctx, tx, tenant, now)
    month, tier = month_of(admitted_at), tier_named(ctx, tenant.tier)
    if tier.runs_per_month is not None:
        runs = totals.used(tx, tenant.id, month).runs + 1
        if runs > tier.runs_per_month:
            raise OverLimit(out_of_runs(tier, month))
        ledger.warn_near_limit(ctx, tx, tenant, month, "runs_per_month", runs)
    return admitted_at


def runs_left(ctx: Context, tx: Transaction, tenant: Tenant) -> int | None:
    """How many more runs this month allows. None if there is no limit."""
    limit = tier_named(ctx, tenant.tier).runs_per_month
    used = totals.used(tx, tenant.id, month_of(ctx.now())).runs
    return None if limit is None else max(0, limit - used)


def check_queue(ctx: Context, tx: Transaction, tenant: Tenant, adding: int) -> None:
    """Refuse a run that makes the queue too long. `adding` is 0 if it already has its row."""
    tier = tier_named(ctx, tenant.tier)
    limit = tier.max_queued_runs
    if limit is not None and queue.length(tx, tenant.id, at_most=limit + 1) + adding > limit:
        queued = pluralize(limit, "run is", "runs are")
        raise OverLimit(
            f"{queued} already queued, which is the {tier.name} tier's max_queued_runs; "
            "wait for some to start, cancel some, or ask the operator for a higher tier."
        )


def shared_spend_left(ctx: Context, tx: Transaction, tenant_id: str, month: str) -> Decimal | None:
    """Dollars left to spend on shared keys, counting live runs. None if there is no limit."""
    limit = tier_named(ctx, tenants.get(tx, tenant_id).tier).shared_spend_per_month
    return None if limit is None else limit - totals.used(tx, tenant_id, month).shared_model_cost
