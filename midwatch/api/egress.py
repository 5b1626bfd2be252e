"""Routes: what the gateway refused."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, CallerDep, SiteDep
from midwatch.model.network.egress_log import Denial
from midwatch.service.attempts import gateway_host

router = APIRouter(tags=["runs"])


@router.get(TENANT + "/runs/{run_id}/denials")
def list_denials(ctx: SiteDep, caller: CallerDep, tenant: str, run_id: str) -> list[Denial]:
    return gateway_host.denials(ctx, caller, tenant, run_id)
