"""Usage: one tenant's against its tier, or that of all tenants."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from fastapi import Response

from midwatch.console import charts, formatting
from midwatch.console.downloads import attachment
from midwatch.console.request_context import After, RequestContext, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.billing.months import check_month, day_of, end_of, month_of, start_of
from midwatch.model.billing.usage import Allowance, Grouping, UsageRow
from midwatch.model.billing.usage_csv import usage_csv
from midwatch.model.units import parse_size
from midwatch.service.billing import storage_meter, usage

router = Pages()

_Measure = Literal["runs", "sandbox_seconds", "model_cost_usd", "egress_bytes"]
_MEASURES: dict[_Measure, tuple[str, Callable[[Any], str]]] = {
    "runs": ("Runs", formatting.number),
    "sandbox_seconds": ("Sandbox time", formatting.duration),
    "model_cost_usd": ("Model cost", formatting.money),
    "egress_bytes": ("Traffic", formatting.size),
}
Sums = dict[_Measure, Decimal]


class Gauge(NamedTuple):
    title: str
    used: str
    limit: str | None
    share: float


@router.get("/usage")
def show_usage(
    req: RequestDep,
    month: str | None = None,
    measure: _Measure = "runs",
    removed: str | None = None,
) -> Response:
    """`removed` is the id of a tenant that no longer exists, whose name another may have."""
    if not (req.may("read") or removed or "tenant" in req.browser.request.query_params):
        return req.redirect("usage", "all", month=month)
    months = _months(req, month)
    month = months["month"]
    start = start_of(month)
    days = [day_of(start + timedelta(days=n)) for n in range((end_of(month) - start).days)]
    by_day = _summed(_rows(req, month, "day", removed), "day")
    by_task = _summed(_rows(req, month, "task", removed), "task")
    rows = _rows(req, month, "month", removed)
    allowance = None if removed else storage_meter.allowance(*req.service_args)
    current = allowance if allowance and month == allowance["month"] else None
    values = [float(by_day[day][measure]) for day in days]
    limits = [current["tier"]["runs_per_month"]] if current else [r["runs_limit"] for r in rows]
    pace = (limits[0] or 0) / len(days) if measure == "runs" and len(limits) == 1 else 0
    # A limit that is far off would flatten the chart, so it is then given only as text.
    highest = max(*values, pace if pace <= 5 * max(values) else 0, 2 if measure == "runs" else 0)
    return req.page(
        "usage.html",
        **months,
        measure=measure,
        measures=_MEASURES,
        tiers=[current["tier"]["name"]] if current else [row["tier"] for row in rows],
        gauges=_gauges(current) if current else [],
        removed=removed,
        name=next((row["tenant"] for row in rows), removed or req.tenant),
        total=_summed(rows, "month")[month],
        days=list(zip(days, values, strict=True)),
        pace=pace,
        top=charts.ceiling(highest, seconds=measure == "sandbox_seconds"),
        tasks=sorted(by_task.items(), key=lambda item: -item[1][measure]),
    )


@router.get("/usage/all")
def show_all(req: RequestDep, month: str | None = None, after: After = None) -> Response:
    months = _months(req, month)
    found = usage.page(req.ctx, req.caller, None, months["month"], after=after)
    return req.page("usage_all.html", **months, found=found)


@router.get("/usage.csv")
def download_csv(
    req: RequestDep,
    month: str | None = None,
    by: Grouping = "month",
    everyone: bool = False,
    removed: str | None = None,
) -> Response:
    month, tenant = _months(req, month)["month"], None if everyone else removed or req.tenant
    rows = (
        usage.rows(req.ctx, req.caller, None, month, by)
        if everyone
        else _rows(req, month, by, removed)
    )
    text = usage_csv(rows, by)
    name = f"usage-{tenant or 'all'}-{month}{f'-by-{by}' * (by != 'month')}.csv"
    return attachment(name, iter([text.encode()]), "text/csv; charset=utf-8")


def _rows(req: RequestContext, month: str, by: Grouping, removed: str | None) -> list[UsageRow]:
    name = None if removed else req.tenant
    return usage.rows(req.ctx, req.caller, name, month, by, tenant_id=removed or None)


def _months(req: RequestContext, wanted: str | None) -> dict[str, str]:
    current = month_of(req.ctx.now())
    month = check_month(wanted or current)
    return {
        "month": month,
        "month_name": f"{start_of(month):%B %Y}",
        "earlier": month_of(start_of(month) - timedelta(days=1)),
        "later": month_of(end_of(month)) if month < current else "",
    }


def _summed(rows: Iterable[UsageRow], key: Grouping) -> dict[str, Sums]:
    """A tenant that changed its tier has a row for each."""
    sums: dict[str, Sums] = defaultdict(lambda: dict.fromkeys(_MEASURES, Decimal(0)))
    for row in rows:
        if group := row[key]:
            for measure in _MEASURES:
                sums[group][measure] += Decimal(row[measure])
    return sums


def _gauges(allowance: Allowance) -> list[Gauge]:
    def gauge(title: str, used: Any, limit: Any, formatter: Callable[[Any], str]) -> Gauge:
        if limit is None:
            return Gauge(title, formatter(used), None, 0)
        return Gauge(
            title, formatter(used), formatter(limit), charts.share(float(used), float(limit))
        )

    tier, spent = allowance["tier"], allowance["shared_model_cost_usd"]
    storage = parse_size(tier["storage"]) if tier["storage"] else None
    return [
        gauge("Runs", allowance["runs"], tier["runs_per_month"], formatting.number),
        gauge("Storage", allowance["storage_bytes"], storage, formatting.size),
        gauge("Spend on shared keys", spent, tier["shared_spend_per_month"], formatting.money),
    ]
