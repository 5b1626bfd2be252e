"""The gates that wait for a decision."""

from typing import Literal

from fastapi import Response

from midwatch.console.request_context import After, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.access import Right
from midwatch.model.errors import Conflict
from midwatch.model.page import PAGE_SIZE
from midwatch.service.runs import gates

router = Pages()


@router.get("/gates")
def list_gates(req: RequestDep, after: After = None) -> Response:
    return req.page("gates.html", found=gates.waiting(*req.service_args, after, PAGE_SIZE))


@router.form("/gates/{gate_id}/{verb}")
def decide(req: RequestDep, gate_id: str, verb: Literal["allow", "deny"]) -> Response:
    req.caller.require(Right.APPROVE)
    gate = gates.get(*req.service_args, gate_id)
    try:
        gates.decide(*req.service_args, gate_id, allow=verb == "allow")
    except Conflict:
        return req.redirect("runs", gate["run"], done="closed")
    return req.redirect("runs", gate["run"])
