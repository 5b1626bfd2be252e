"""Writing the ledger. Each function runs in the tenant's write transaction."""

from dataclasses import replace
from datetime import datetime
from decimal import Decimal

from midwatch.model.access import Tenant
from midwatch.model.billing.ledger import RUN, Amounts, Event, gib_seconds
from midwatch.model.billing.months import day_of, month_of, start_of
from midwatch.model.billing.quota import Limit, QuotaWarning, quota_warning
from midwatch.model.billing.usage import Grouping
from midwatch.records import billing_periods, ledger, totals
from midwatch.records.billing_periods import BillingPeriod
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.records.totals import Total
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.notifications import outbox


def bill(ctx: Context, tx: Transaction, tenant: Tenant, run: Run, counted: bool = True) -> None:
    """Record a run, in the transaction that settles it. A run whose job never started is free.

    A run that is not `counted` is free too, except for its spend on shared keys: the operator has
    paid that, and a job must not get a refund by crashing its own sandbox.
    """
    if run.admitted_at is None or run.started_at is None or not (counted or run.shared_model_cost):
        return
    amounts = Amounts(
        runs=int(counted),
        sandbox_ms=run.sandbox_ms,
        gib_seconds=gib_seconds(run.memory or 0, run.sandbox_ms),
        egress_bytes=run.egress_bytes,
        input_tokens=run.input_tokens,
        output_tokens=run.output_tokens,
        model_cost=run.model_cost,
        shared_model_cost=run.shared_model_cost,
    )
    event = Event(
        id=f"run-{tenant.id}-{run.id}",
        type=RUN,
        time=run.admitted_at,
        tenant_id=tenant.id,
        tenant=tenant.name,
        billing_id=tenant.billing_id,
        tier=run.tier or tenant.tier,
        amounts=amounts,
        task=run.task,
        run_id=run.id,
    )
    record(ctx, tx, event)
    if run.shared_model_cost:
        month = month_of(run.admitted_at)
        spent = sum(
            total.amounts.shared_model_cost for total in totals.of_month(tx, tenant.id, month)
        )
        warn_near_limit(ctx, tx, tenant, month, "shared_spend_per_month", spent)


def record(ctx: Context, tx: Transaction, event: Event) -> None:
    """Append an event and add it to the totals. A repeated event is ignored."""
    if not ledger.append(tx, event):
        return
    month, limit = month_of(event.time), runs_limit(ctx, event.tier)
    items: dict[Grouping, str] = {"month": month, "day": day_of(event.time)}
    if event.task is not None:
        items["task"] = event.task
    for grouping, item in items.items():
        key = (month, grouping, event.tenant_id, item, event.tier)
        totals.add(tx, Total(*key, event.tenant, event.billing_id, limit, event.amounts))


def open_month(ctx: Context, tx: Transaction, tenant: Tenant, now: datetime) -> datetime:
    """Close the tenant's months before this one, and return the time to record events under.

    That is `now`, unless its month is closed: midnight passed while the caller waited for the
    write lock, or its clock is behind another host's. Then it is the start of the open month.
    """
    period = billing_periods.find(tx, tenant.id)
    if period is None or period.month < month_of(now):
        period = BillingPeriod(tenant.id, month_of(now), announced=[])
        billing_periods.put(tx, period)
        totals.add(tx, blank_total(ctx, tenant, period.month))
    return max(now, start_of(period.month))


def warn_near_limit(
    ctx: Context, tx: Transaction, tenant: Tenant, month: str, limit: Limit, used: int | Decimal
) -> None:
    """Warn the tenant that it has reached 80% or 100% of a limit, once in the open month."""
    if (warning := unsent_warning(ctx, tx, tenant, month, limit, used)) and (
        period := billing_periods.find(tx, tenant.id)
    ):
        billing_periods.put(tx, replace(period, announced=[*period.announced, warning.key]))
        outbox.enqueue(ctx, tx, tenant.id, kind="quota", title=warning.title, body=warning.body)


def unsent_warning(
    ctx: Context, tx: Transaction, tenant: Tenant, month: str, limit: Limit, used: int | Decimal
) -> QuotaWarning | None:
    tier = tiers.find(ctx, tenant.tier)
    warning = quota_warning(tenant.name, tier, limit, used, month) if tier else None
    period = billing_periods.find(tx, tenant.id) if warning else None
    if warning and period and period.month == month and warning.key not in period.announced:
        return warning
    return None


def refresh_open_month(ctx: Context, tx: Transaction, tenant: Tenant) -> None:
    """Give the open month a row for the tenant's tier, and drop empty rows of its former tiers."""
    month = month_of(open_month(ctx, tx, tenant, ctx.now()))
    if not totals.unsettled(tx, tenant.id, month).runs:
        for total in totals.of_month(tx, tenant.id, month):
            if total.amounts == Amounts():
                totals.remove(tx, total)
    totals.add(tx, blank_total(ctx, tenant, month))


def blank_total(ctx: Context, tenant: Tenant, month: str) -> Total:
    """An empty total, so that `usage` shows a row for the month before any run has settled."""
    return Total(
        month=month,
        grouping="month",
        tenant_id=tenant.id,
        item=month,
        tier=tenant.tier,
        tenant=tenant.name,
        billing_id=tenant.billing_id,
        runs_limit=runs_limit(ctx, tenant.tier),
        amounts=Amounts(),
    )


def runs_limit(ctx: Context, tier_name: str) -> int | None:
    tier = tiers.find(ctx, tier_name)
    return tier.runs_per_month if tier else None
