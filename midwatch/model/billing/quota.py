"""When a tenant hears that a limit is near, and in what words."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from midwatch.model.billing.months import day_of, end_of
from midwatch.model.billing.tiers import Tier
from midwatch.model.units import format_money, rough_size

Limit = Literal["runs_per_month", "shared_spend_per_month", "storage"]

_PERCENTS = (100, 80)
_WORDS: dict[Limit, tuple[str, Callable[[Any], str], str]] = {
    "runs_per_month": ("this month's runs", str, "runs are refused until {reset}"),
    "shared_spend_per_month": (
        "this month's spend on shared keys",
        lambda dollars: f"${format_money(dollars)}",
        "requests with shared keys are refused until {reset}",
    ),
    "storage": (
        "its storage",
        rough_size,
        "new files are refused until `midwatch files prune` makes room",
    ),
}


@dataclass(frozen=True)
class QuotaWarning:
    key: str  # The same news has the same key. After a change of the limit it is news again.
    title: str
    body: str


def notice(
    tenant: str, tier: Tier, limit: Limit, used: int | Decimal, month: str
) -> QuotaWarning | None:
    """What there is to say about this much use, if anything."""
    most = getattr(tier, limit)
    percent = next((p for p in _PERCENTS if most and used * 100 >= most * p), None)
    if percent is None:
        return None
    what, show, effect = _WORDS[limit]
    effect = effect.format(reset=f"{day_of(end_of(month))} (UTC)")
    return QuotaWarning(
        key=f"{limit}:{most}:{percent}",
        title=f"{tenant} has used {percent}% of {what}",
        body=(
            f"That is {show(used)} of the {show(most)} that the {tier.name} tier allows. "
            f"Beyond that, {effect}. The operator can raise the tier."
        ),
    )


def out_of_runs(tier: Tier, month: str) -> str:
    return (
        f"The {tier.name} tier's runs_per_month of {tier.runs_per_month} is used up; it resets on "
        f"{day_of(end_of(month))} (UTC), or the operator can raise the tier."
    )
