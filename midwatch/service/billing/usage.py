"""Usage: the ledger's totals, by month, day or task."""

from contextlib import suppress

from midwatch.model.access import Caller, Right, Role
from midwatch.model.billing.months import check_month, month_of
from midwatch.model.billing.usage import Grouping, UsageRow
from midwatch.model.errors import Forbidden, Invalid, NotFound
from midwatch.model.names import OWN_TENANT
from midwatch.model.page import MAX_PAGE_SIZE, PAGE_SIZE, Page, page_of
from midwatch.records import billing_periods, tenants, totals
from midwatch.records.totals import Total
from midwatch.service import access
from midwatch.service.billing import ledger
from midwatch.service.context import Context


def page(
    ctx: Context,
    caller: Caller,
    tenant_name: str | None,
    month: str | None = None,
    by: Grouping = "month",
    after: str | None = None,
    limit: int = PAGE_SIZE,
    *,
    tenant_id: str | None = None,
) -> Page[UsageRow]:
    """One tenant's rows, or with None those of all, removed ones too. The default is this month.

    `tenant_id` picks one out of all, which is the only way to name a removed tenant.
    """
    if tenant_id is not None and not (tenant_id.isascii() and tenant_id.isalnum()):
        raise Invalid("That is not a tenant's id; take `tenant_id` from a row of all tenants.")
    tenant_id = _scope(ctx, caller, tenant_name) or tenant_id
    this_month = month_of(ctx.now())
    month = this_month if month is None else check_month(month)
    _close_earlier_months(ctx, this_month, tenant_id)
    with ctx.db.read() as tx:
        found = totals.page(tx, month, by, tenant_id, _parse_cursor(after), limit + 1)
        ids = {total.tenant_id for total in found}
        busy = totals.unsettled_tenants(tx, month, ids)
        counted, tiers = totals.runs_counted(tx, month, ids), totals.current_tiers(tx, ids)
    over = month < this_month
    # A month that is over keeps the limit that it had, even if the tiers file changes.
    limits = {} if over else {t: ledger.runs_limit(ctx, t) for t in {t.tier for t in found}}
    shown = page_of(found, limit, lambda t: "/".join(getattr(t, name) for name in totals.ORDER))

    def row(total: Total) -> UsageRow:
        in_force = over or tiers.get(total.tenant_id, total.tier) == total.tier
        return {
            "tenant": total.tenant,
            "tier": total.tier,
            "month": total.month,
            "day": total.item if total.grouping == "day" else None,
            "task": total.item if total.grouping == "task" else None,
            "final": over and total.tenant_id not in busy,
            "runs_limit": limits.get(total.tier, total.runs_limit),
            "runs_counted": counted[total.tenant_id] if in_force else None,
            **total.amounts.dump(),
            "billing_id": total.billing_id,
            "tenant_id": total.tenant_id,
            "removed": total.tenant_id not in tiers,
        }

    return {"items": [*map(row, shown["items"])], "next": shown["next"]}


def rows(
    ctx: Context,
    caller: Caller,
    tenant_name: str | None,
    month: str | None = None,
    by: Grouping = "month",
    *,
    tenant_id: str | None = None,
) -> list[UsageRow]:
    """The rows of every page."""
    month = month_of(ctx.now()) if month is None else month
    found: list[UsageRow] = []
    after = None
    while True:
        part = page(ctx, caller, tenant_name, month, by, after, MAX_PAGE_SIZE, tenant_id=tenant_id)
        found += part["items"]
        if (after := part["next"]) is None:
            return found


def require_all_tenants(caller: Caller) -> None:
    caller.require(Right.USAGE)
    if not caller.sees_all_tenants:
        raise Forbidden(
            f"This key sees only the usage of the tenant {caller.tenant}; "
            "use one with the role operator or billing."
        )


def _scope(ctx: Context, caller: Caller, name: str | None) -> str | None:
    if name is None or (name == OWN_TENANT and caller.role is Role.BILLING):
        require_all_tenants(caller)
        return None
    return access.tenant(ctx, caller, name, Right.USAGE).id


def _close_earlier_months(ctx: Context, month: str, tenant_id: str | None) -> None:
    """Before a month is called final, wait for admissions in progress and block later ones."""
    with ctx.db.read() as tx:
        behind = billing_periods.open_before(tx, month, tenant_id)
    for each in behind:
        with suppress(NotFound), ctx.db.write(each) as tx:
            ledger.open_month(ctx, tx, tenants.get(tx, each), ctx.now())


def _parse_cursor(after: str | None) -> list[str] | None:
    key = after.split("/") if after else None
    if key and len(key) != len(totals.ORDER):
        raise Invalid("That is not a cursor of this list; pass `next` of the page before.")
    return key
