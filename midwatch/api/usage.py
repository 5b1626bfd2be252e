"""Routes: usage, and the ledger's events."""

from typing import Annotated

from fastapi import APIRouter, Query

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit
from midwatch.model.billing.usage import (
    Allowance,
    EventPage,
    Grouping,
    PushStatus,
    SetAside,
    UsageRow,
)
from midwatch.model.fields import Instant
from midwatch.model.page import MAX_PAGE_SIZE, PAGE_SIZE, Page
from midwatch.service.billing import export, feed, storage_meter, usage

router = APIRouter(tags=["usage"])

_Month = Annotated[
    str | None, Query(description="In UTC. The default is this month.", examples=["2027-01"])
]


@router.get(f"{TENANT}/usage")
def get_usage(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    month: _Month = None,
    by: Grouping = "month",
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[UsageRow]:
    """One tenant's usage in a month: a row per tier, and per day or task if asked."""
    return usage.page(ctx, caller, tenant, month, by, after, limit)


@router.get(f"{TENANT}/usage/allowance")
def get_allowance(ctx: ContextDep, caller: CallerDep, tenant: str) -> Allowance:
    """The tenant's tier, and how much of it is in use."""
    return storage_meter.allowance(ctx, caller, tenant)


@router.get("/v1/usage")
def get_all_usage(
    ctx: ContextDep,
    caller: CallerDep,
    month: _Month = None,
    by: Grouping = "month",
    after: After = None,
    limit: Limit = MAX_PAGE_SIZE,
) -> Page[UsageRow]:
    """The usage of every tenant, removed ones included."""
    return usage.page(ctx, caller, None, month, by, after, limit)


@router.get("/v1/usage/events")
def list_usage_events(
    ctx: ContextDep, caller: CallerDep, after: After = None, limit: Limit = MAX_PAGE_SIZE
) -> EventPage:
    """The ledger as CloudEvents. A reader that passes `next` as `after` gets each one once."""
    return feed.events(ctx, caller, after, limit)


@router.get("/v1/billing")
def get_push_status(ctx: ContextDep, caller: CallerDep) -> PushStatus:
    """How far the ledger has been pushed to the billing system."""
    return export.status(ctx, caller)


@router.get("/v1/billing/set-aside")
def list_set_aside(
    ctx: ContextDep, caller: CallerDep, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[SetAside]:
    """Usage that the billing system rejected, or may have accepted without confirming."""
    return export.set_aside(ctx, caller, after, limit)


@router.post("/v1/billing/retry")
def retry_set_aside(ctx: ContextDep, caller: CallerDep) -> PushStatus:
    """Send again all that was set aside, to the billing ids that the tenants have now."""
    return export.retry(ctx, caller)


@router.post(TENANT + "/usage/resend")
def resend_usage(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    since: Instant,
    until: Instant,
    meter: str | None = None,
) -> PushStatus:
    """Send a period's usage to Stripe again. What Stripe had counted is then counted twice."""
    return export.resend(ctx, caller, tenant, since, until, meter)
