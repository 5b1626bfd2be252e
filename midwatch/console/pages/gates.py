"""The gates that wait for a decision."""

from typing import Literal

from fastapi import Response

from midwatch.console.request_context import After, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.page import PAGE_SIZE
from midwatch.service.runs import gates

router = Pages()


@router.get("/gates")
def list_gates(req: RequestDep, after: After = None) -> Response:
    return req.page("gates.html", found=gates.waiting(*req.service_args, after, PAGE_SIZE))


@router.form("/gates/{gate_id}/{verb}")
def decide(req: RequestDep, gate_id: str, verb: Literal["allow", "deny"]) -> Response:
    gate = gates.decide(*req.service_args, gate_id, allow=verb == "allow")
    return req.redirect("runs", gate["run"], done="allowed" if verb == "allow" else "denied")
