"""Routes: usage, and the ledger's events."""

from typing import Annotated

from fastapi import APIRouter, Query

from midwatch.api.dependencies import TENANT, After, CallerDep, Limit, SiteDep
from midwatch.model.page import MAX_PAGE_SIZE, PAGE_SIZE, Page
from midwatch.model.usage import EventPage, Grouping, UsageRow
from midwatch.service import feed, usage

router = APIRouter(tags=["usage"])

_Month = Annotated[
    str | None, Query(description="In UTC. The default is this month.", examples=["2027-01"])
]


@router.get(f"{TENANT}/usage")
def get_usage(
    site: SiteDep,
    caller: CallerDep,
    tenant: str,
    month: _Month = None,
    by: Grouping = "month",
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[UsageRow]:
    """One tenant's usage in a month: a row per tier, and per day or task if asked."""
    return usage.page(site, caller, tenant, month, by, after, limit)


@router.get("/v1/usage")
def get_all_usage(
    site: SiteDep,
    caller: CallerDep,
    month: _Month = None,
    by: Grouping = "month",
    after: After = None,
    limit: Limit = MAX_PAGE_SIZE,
) -> Page[UsageRow]:
    """The usage of every tenant, removed ones included."""
    return usage.page(site, caller, None, month, by, after, limit)


@router.get("/v1/usage/events")
def list_usage_events(
    site: SiteDep, caller: CallerDep, after: After = None, limit: Limit = MAX_PAGE_SIZE
) -> EventPage:
    """The ledger as CloudEvents. A reader that passes `next` as `after` gets each one once."""
    return feed.events(site, caller, after, limit)
