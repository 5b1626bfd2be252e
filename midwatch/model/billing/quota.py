"""When a tenant is warned that it is near a limit, and the text of the warning."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from midwatch.model.billing.months import day_of, end_of
from midwatch.model.billing.tiers import Tier
from midwatch.model.units import format_money, rounded_size

Limit = Literal["runs_per_month", "shared_spend_per_month", "storage"]

_PERCENTS = (100, 80)
_TEXTS: dict[Limit, tuple[str, Callable[[Any], str], str]] = {
    "runs_per_month": ("this month's runs", str, "runs are refused until {reset}"),
    "shared_spend_per_month": (
        "this month's spend on shared keys",
        lambda dollars: f"${format_money(dollars)}",
        "requests with shared keys are refused until {reset}",
    ),
    "storage": (
        "its storage",
        rounded_size,
        "nothing is deleted, but new files and skills are refused until `midwatch files prune` "
        "makes room; logs count too, and its `--logs` removes old ones",
    ),
}


@dataclass(frozen=True)
class QuotaWarning:
    key: str  # A warning is sent once per key. The key changes when the limit does.
    title: str
    body: str


def quota_warning(
    tenant: str, tier: Tier, limit: Limit, used: int | Decimal, month: str
) -> QuotaWarning | None:
    """The warning for this much usage, or None below 80% of the limit."""
    maximum = getattr(tier, limit)
    percent = next((p for p in _PERCENTS if maximum and used * 100 >= maximum * p), None)
    if percent is None:
        return None
    what, show, effect = _TEXTS[limit]
    effect = effect.format(reset=f"{day_of(end_of(month))} (UTC)")
    return QuotaWarning(
        key=f"{limit}:{maximum}:{percent}",
        title=f"{tenant} has used {percent}% of {what}",
        body=(
            f"That is {show(used)} of the {show(maximum)} that the {tier.name} tier allows. "
            f"Beyond that, {effect}. The operator can raise the tier."
        ),
    )


def out_of_runs(tier: Tier, month: str) -> str:
    return (
        f"The {tier.name} tier's runs_per_month of {tier.runs_per_month} is used up; it resets on "
        f"{day_of(end_of(month))} (UTC), or the operator can raise the tier."
    )
