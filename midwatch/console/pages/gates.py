"""Gates: what waits for a person."""

from typing import Literal

from fastapi import Response

from midwatch.console.request_context import After, VisitDep
from midwatch.console.routing import Pages
from midwatch.model.page import PAGE_SIZE
from midwatch.service.runs import gates

router = Pages()


@router.get("/gates")
def list_gates(visit: VisitDep, after: After = None) -> Response:
    return visit.page("gates.html", found=gates.waiting(*visit.asking, after, PAGE_SIZE))


@router.form("/gates/{gate_id}/{verb}")
def decide(visit: VisitDep, gate_id: str, verb: Literal["allow", "deny"]) -> Response:
    gate = gates.decide(*visit.asking, gate_id, allow=verb == "allow")
    return visit.go("runs", gate["run"], done="allowed" if verb == "allow" else "denied")
