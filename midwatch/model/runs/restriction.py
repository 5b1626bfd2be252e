"""Narrowing a live run."""

from decimal import Decimal, InvalidOperation

from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.names import check_variable
from midwatch.model.network.rules import parse_rule
from midwatch.model.runs.run import Restriction
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_money

_MAX_RULES = 1000


def narrowed(spec: TaskSpec, before: Restriction, more: Restriction) -> Restriction:
    """Both restrictions at once. Nothing in the second can undo anything in the first."""
    deny, revoke, budget = more.get("deny", []), more.get("revoke", []), more.get("budget")
    if not deny and not revoke and budget is None:
        raise Invalid("There is nothing to withdraw; name a host to deny, a secret or a budget.")
    for rule in deny:
        parse_rule(rule)
    for name in revoke:
        if check_variable(name) not in spec.secrets:
            granted = ", ".join(spec.secrets) or "none"
            raise Invalid(f"The run has no secret {name} (it has {granted}); check the name.")
    result: Restriction = {
        "deny": list(dict.fromkeys([*before.get("deny", []), *deny])),
        "revoke": list(dict.fromkeys([*before.get("revoke", []), *revoke])),
    }
    if len(result["deny"]) > _MAX_RULES:
        raise OverLimit(f"A run takes {_MAX_RULES} denials at most; deny '*', or cancel it.")
    present = before.get("budget")
    if budget is not None:
        present = _lowered(spec.budget if present is None else Decimal(present), budget)
    if present is not None:
        result["budget"] = present
    return result


def _lowered(present: Decimal | None, typed: str) -> str:
    try:
        budget = Decimal(typed.removeprefix("$"))
        valid = 0 <= budget <= 1_000_000 and budget == round(budget, 12)
    except InvalidOperation:
        valid = False
    if not valid:
        raise Invalid(f"{typed[:40]!r} is not an amount of dollars; write it like 1.50.")
    if present is not None and budget > present:
        raise Invalid(f"The run's budget is {format_money(present)}, and can only be lowered.")
    return format_money(budget)
