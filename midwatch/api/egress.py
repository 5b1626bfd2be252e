"""Routes: the requests that the gateway denied."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep
from midwatch.model.network.egress_log import Denial
from midwatch.service.reports import details

router = APIRouter(tags=["runs"])


@router.get(TENANT + "/runs/{run_id}/denials")
def list_denials(ctx: ContextDep, caller: CallerDep, tenant: str, run_id: str) -> list[Denial]:
    return details.denials(ctx, caller, tenant, run_id)
