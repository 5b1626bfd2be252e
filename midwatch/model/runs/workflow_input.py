"""What people type into Temporal's UI. Each error shows what to type instead."""

from typing import Any

from midwatch.model.errors import Invalid
from midwatch.model.names import DEFAULT_TENANT, check_name, nearest
from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.run import Restriction

RUN_EXAMPLE = '{"tenant": "default", "task": "nightly-report", "params": {}}'
_RESTRICT_EXAMPLE = '{"deny": ["api.example.com"], "revoke": ["API_KEY"], "budget": "1.50"}'
_DECIDE_EXAMPLE = '{"decision": "allow", "gate": "ID"}; with one gate waiting, leave out "gate"'


def parse_request(typed: object) -> Request:
    """The input only names a task. It cannot set the command or the permissions."""
    keys = _object(typed, ("tenant", "task", "params", "for"), RUN_EXAMPLE)
    tenant, task = keys.get("tenant", DEFAULT_TENANT), keys.get("task")
    params = keys.get("params", {})
    if not isinstance(tenant, str) or not isinstance(task, str):
        raise _wrong('"tenant" and "task" must be names in quotes', RUN_EXAMPLE)
    if not isinstance(params, dict) or not all(isinstance(v, str) for v in params.values()):
        raise _wrong('"params" must map names to values in quotes', RUN_EXAMPLE)
    if not isinstance(keys.get("for", ""), str):
        raise _wrong(
            '"for" must be a date or a time in quotes', '{"task": "a", "for": "2027-01-31"}'
        )
    names = check_name("tenant", tenant), check_name("task", task)
    return Request(*names, params, for_time=keys.get("for"))


def parse_restriction(typed: object) -> Restriction:
    keys = _object(typed, ("deny", "revoke", "budget"), _RESTRICT_EXAMPLE)
    lists = {key: keys.get(key, []) for key in ("deny", "revoke")}
    lists = {key: [value] if isinstance(value, str) else value for key, value in lists.items()}
    if not all(isinstance(v, list) and all(isinstance(i, str) for i in v) for v in lists.values()):
        raise _wrong('"deny" and "revoke" must be lists of text', _RESTRICT_EXAMPLE)
    budget = None if "budget" not in keys else str(keys["budget"])
    return {"deny": lists["deny"], "revoke": lists["revoke"], "budget": budget}


def parse_decision(typed: object) -> tuple[str | None, bool]:
    """The gate's id, if one was given, and whether to allow."""
    typed = {"decision": typed} if isinstance(typed, str) else typed
    keys = _object(typed, ("decision", "gate"), _DECIDE_EXAMPLE)
    if keys.get("decision") not in ("allow", "deny") or not isinstance(keys.get("gate", ""), str):
        raise _wrong('"decision" must be "allow" or "deny"', _DECIDE_EXAMPLE)
    return keys.get("gate"), keys["decision"] == "allow"


def _object(typed: object, known: tuple[str, ...], example: str) -> dict[str, Any]:
    if not isinstance(typed, dict):
        raise _wrong("it is missing" if typed is None else "it is not a JSON object", example)
    if unknown := typed.keys() - known:
        key = min(unknown)
        hint = f' (is "{guess}" meant?)' if (guess := nearest(key, known)) else ""
        raise _wrong(f'"{key[:40]}" is not one of its keys{hint}', example)
    return {key: value for key, value in typed.items() if value is not None}


def _wrong(cause: str, example: str) -> Invalid:
    return Invalid(f"The input cannot be used, as {cause}; type it like {example}")
