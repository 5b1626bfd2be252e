"""Whether a run may start another model call, and the record of one that it made."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from midwatch.model.units import format_money

# A call's cost is known only when it ends, so a limit can be overshot by at most this many calls.
# Further calls wait, and are then checked against the limit.
MAX_LIMITED_CALLS = 8
# After this long, a call no longer makes the task's other calls wait. Its run may be paused.
MAX_CALL_TIME = timedelta(minutes=15)
MAX_LISTED_CALLS = 10_000  # For one run. The last one listed also has the sums of all later ones.

# `lost`: the call was under way when its worker was killed, so its cost is not known.
Basis = Literal["reported", "estimated", "lost"]


class ModelCall(TypedDict):
    time: str
    host: str
    model: str
    input_tokens: int
    output_tokens: int
    cost_usd: str
    basis: Basis
    attempt: int


class LimitReached(NamedTuple):
    reason: Literal["budget", "shared_spend"]
    message: str


@dataclass(frozen=True)
class MonthlySpend:
    """What all the runs of a task have spent in this calendar month."""

    budget: Decimal
    spent: Decimal
    dearest_call: Decimal
    open_calls: int
    resets: str

    @property
    def has_room(self) -> bool:
        """False while the calls under way could use up the budget, so the next one must wait."""
        expected = self.spent + self.open_calls * self.dearest_call
        return self.open_calls < MAX_LIMITED_CALLS and expected < self.budget


@dataclass(frozen=True)
class Allowance:
    spent: Decimal  # By this run, over all its attempts.
    budget: Decimal | None
    month: MonthlySpend | None
    shared_left: Decimal | None  # What remains of the tier's monthly limit for shared keys.
    shared_resets: str

    def limit_reached(self) -> LimitReached | None:
        if self.budget is not None and self.spent >= self.budget:
            return LimitReached(
                "budget",
                f"This run has spent ${format_money(self.spent)} on models, and its budget "
                f"is ${format_money(self.budget)}; raise `budget` in the task for later runs.",
            )
        if (month := self.month) and month.spent >= month.budget:
            return LimitReached(
                "budget",
                f"This task has spent ${format_money(month.spent)} on models this month, and its "
                f"monthly budget is ${format_money(month.budget)}; raise `monthly_budget`, or "
                f"wait until {month.resets} (UTC).",
            )
        if self.shared_left is not None and self.shared_left <= 0:
            return LimitReached(
                "shared_spend",
                f"The tier's shared_spend_per_month is used up until {self.shared_resets} "
                "(UTC); set a key of your own with `midwatch secret set`.",
            )
        return None
