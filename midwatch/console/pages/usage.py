"""Usage: one tenant's against its tier, or that of all tenants."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from fastapi import Response

from midwatch.console import charts, wording
from midwatch.console.downloads import attachment
from midwatch.console.request_context import After, RequestContext, VisitDep
from midwatch.console.routing import Pages
from midwatch.model.billing.months import check_month, day_of, end_of, month_of, start_of
from midwatch.model.billing.usage import Allowance, Grouping, UsageRow
from midwatch.model.billing.usage_csv import usage_csv
from midwatch.model.units import parse_size
from midwatch.service.billing import storage_meter, usage

router = Pages()

_Measure = Literal["runs", "sandbox_seconds", "model_cost_usd", "egress_bytes"]
_MEASURES: dict[_Measure, tuple[str, Callable[[Any], str]]] = {
    "runs": ("Runs", wording.number),
    "sandbox_seconds": ("Sandbox time", wording.span),
    "model_cost_usd": ("Model cost", wording.money),
    "egress_bytes": ("Traffic", wording.size),
}
Sums = dict[_Measure, Decimal]


class Gauge(NamedTuple):
    title: str
    used: str
    limit: str | None
    share: float


@router.get("/usage")
def show_usage(visit: VisitDep, month: str | None = None, measure: _Measure = "runs") -> Response:
    if not visit.may("read") and "tenant" not in visit.browser.request.query_params:
        return visit.go("usage", "all", month=month)
    months = _months(visit, month)
    month = months["month"]
    start = start_of(month)
    days = [day_of(start + timedelta(days=n)) for n in range((end_of(month) - start).days)]
    by_day = _summed(usage.rows(*visit.asking, month, "day"), "day")
    by_task = _summed(usage.rows(*visit.asking, month, "task"), "task")
    rows, allowance = usage.rows(*visit.asking, month), storage_meter.allowance(*visit.asking)
    current = month == allowance["month"]
    values = [float(by_day[day][measure]) for day in days]
    limits = [allowance["tier"]["runs_per_month"]] if current else [r["runs_limit"] for r in rows]
    pace = (limits[0] or 0) / len(days) if measure == "runs" and len(limits) == 1 else 0
    # A limit that is far off would flatten the chart, so then it is only named.
    highest = max(*values, pace if pace <= 5 * max(values) else 0, 2 if measure == "runs" else 0)
    return visit.page(
        "usage.html",
        **months,
        measure=measure,
        measures=_MEASURES,
        tiers=[allowance["tier"]["name"]] if current else [row["tier"] for row in rows],
        gauges=_gauges(allowance) if current else [],
        total=_summed(rows, "month")[month],
        days=list(zip(days, values, strict=True)),
        pace=pace,
        top=charts.ceiling(highest, seconds=measure == "sandbox_seconds"),
        tasks=sorted(by_task.items(), key=lambda item: -item[1][measure]),
    )


@router.get("/usage/all")
def show_all(visit: VisitDep, month: str | None = None, after: After = None) -> Response:
    months = _months(visit, month)
    found = usage.page(visit.ctx, visit.caller, None, months["month"], after=after)
    return visit.page("usage_all.html", **months, found=found)


@router.get("/usage.csv")
def download_csv(
    visit: VisitDep, month: str | None = None, by: Grouping = "month", everyone: bool = False
) -> Response:
    month, tenant = _months(visit, month)["month"], None if everyone else visit.tenant
    text = usage_csv(usage.rows(visit.ctx, visit.caller, tenant, month, by), by)
    name = f"usage-{tenant or 'all'}-{month}{f'-by-{by}' * (by != 'month')}.csv"
    return attachment(name, iter([text.encode()]), "text/csv; charset=utf-8")


def _months(visit: RequestContext, wanted: str | None) -> dict[str, str]:
    current = month_of(visit.ctx.now())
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
        for measure in _MEASURES if row[key] else ():
            sums[row[key] or ""][measure] += Decimal(row[measure])
    return sums


def _gauges(allowance: Allowance) -> list[Gauge]:
    def gauge(title: str, used: Any, limit: Any, words: Callable[[Any], str]) -> Gauge:
        if limit is None:
            return Gauge(title, words(used), None, 0)
        return Gauge(title, words(used), words(limit), charts.share(float(used), float(limit)))

    tier, spent = allowance["tier"], allowance["shared_model_cost_usd"]
    storage = parse_size(tier["storage"]) if tier["storage"] else None
    return [
        gauge("Runs", allowance["runs"], tier["runs_per_month"], wording.number),
        gauge("Storage", allowance["storage_bytes"], storage, wording.size),
        gauge("Spend on shared keys", spent, tier["shared_spend_per_month"], wording.money),
    ]
