"""Routes that control a live run, and decide its gates."""

from typing import Literal

from fastapi import APIRouter
from pydantic import Field

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit, StrictBody
from midwatch.model.fields import Text
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.runs.run import GateView, Record, Restriction
from midwatch.service.runs import control, gates

router = APIRouter(prefix=TENANT, tags=["control"])


class Withdrawal(StrictBody):
    deny: list[Text] = Field([], description="Hosts, or rules as in a task's `deny`.")
    revoke: list[Text] = Field([], description="Names of secrets.")
    budget: Text | None = Field(None, description="Dollars, as a decimal string.")


class Decision(StrictBody):
    decision: Literal["allow", "deny"]


@router.post("/runs/{run}/cancel")
def cancel_run(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Record:
    """A waiting run ends at once. A job gets SIGTERM, and SIGKILL five seconds later."""
    return control.cancel(ctx, caller, tenant, run)


@router.post("/runs/{run}/pause")
def pause_run(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Record:
    return control.pause(ctx, caller, tenant, run)


@router.post("/runs/{run}/resume")
def resume_run(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Record:
    return control.resume(ctx, caller, tenant, run)


@router.post("/runs/{run}/restrict")
def restrict_run(
    ctx: ContextDep, caller: CallerDep, tenant: str, run: str, body: Withdrawal
) -> Restriction:
    """Once this returns, no later request of the run uses what was withdrawn."""
    restriction = Restriction(deny=body.deny, revoke=body.revoke, budget=body.budget)
    return control.restrict(ctx, caller, tenant, run, restriction)


@router.get("/gates")
def list_gates(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[GateView]:
    """The gates that wait for a decision, oldest first."""
    return gates.waiting(ctx, caller, tenant, after, limit)


@router.put("/gates/{gate}/decision")
def decide_gate(
    ctx: ContextDep, caller: CallerDep, tenant: str, gate: str, body: Decision
) -> GateView:
    return gates.decide(ctx, caller, tenant, gate, allow=body.decision == "allow")
