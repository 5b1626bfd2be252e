"""Writing the ledger. Each function works in a write transaction of the tenant's."""

from dataclasses import replace
from datetime import datetime
from decimal import Decimal

from midwatch.model.access import Tenant
from midwatch.model.billing.ledger import RUN, Amounts, Event, gib_seconds
from midwatch.model.billing.months import day_of, month_of, start_of
from midwatch.model.billing.quota import Limit, QuotaWarning, notice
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
    """Enter a run, in the transaction that settles it. One whose job never started is free.

    So is one that is not `counted`, but for what it spent on shared keys. That money is gone, and
    a job that brought down its own sandbox must not get it back.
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
    enter(ctx, tx, event)
    if run.shared_model_cost:
        month = month_of(run.admitted_at)
        spent = sum(
            total.amounts.shared_model_cost for total in totals.of_month(tx, tenant.id, month)
        )
        announce(ctx, tx, tenant, month, "shared_spend_per_month", spent)


def enter(ctx: Context, tx: Transaction, event: Event) -> None:
    """Append an event and add it to the totals, once however often it is entered."""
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
    """Close the tenant's months before this one, and give the time under which to enter things.

    That is `now`, unless its month is closed: midnight passed while the caller waited for its
    turn, or its clock is behind another host's. Then it is the start of the open month.
    """
    book = billing_periods.find(tx, tenant.id)
    if book is None or book.month < month_of(now):
        book = BillingPeriod(tenant.id, month_of(now), announced=[])
        billing_periods.put(tx, book)
        totals.add(tx, blank_total(ctx, tenant, book.month))
    return max(now, start_of(book.month))


def announce(
    ctx: Context, tx: Transaction, tenant: Tenant, month: str, limit: Limit, used: int | Decimal
) -> None:
    """Tell the tenant of reaching 80% or 100% of a limit, once in the open month."""
    if (new := news(ctx, tx, tenant, month, limit, used)) and (
        book := billing_periods.find(tx, tenant.id)
    ):
        billing_periods.put(tx, replace(book, announced=[*book.announced, new.key]))
        outbox.post(ctx, tx, tenant.id, kind="quota", title=new.title, body=new.body)


def news(
    ctx: Context, tx: Transaction, tenant: Tenant, month: str, limit: Limit, used: int | Decimal
) -> QuotaWarning | None:
    tier = tiers.find(ctx, tenant.tier)
    new = notice(tenant.name, tier, limit, used, month) if tier else None
    book = billing_periods.find(tx, tenant.id) if new else None
    return new if new and book and book.month == month and new.key not in book.announced else None


def follow_tenant(ctx: Context, tx: Transaction, tenant: Tenant) -> None:
    """Have the open month show the tenant's tier, and no former one under which nothing ran."""
    month = month_of(open_month(ctx, tx, tenant, ctx.now()))
    if not totals.unsettled(tx, tenant.id, month).runs:
        for total in totals.of_month(tx, tenant.id, month):
            if total.amounts == Amounts():
                totals.remove(tx, total)
    totals.add(tx, blank_total(ctx, tenant, month))


def blank_total(ctx: Context, tenant: Tenant, month: str) -> Total:
    """What gives `usage` a row, and one that is not final, before anything has settled."""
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
