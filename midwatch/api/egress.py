"""Routes: what the gateway refused."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, CallerDep, SiteDep
from midwatch.model.decisions import Denial
from midwatch.service import egress

router = APIRouter(tags=["runs"])


@router.get(TENANT + "/runs/{run_id}/denials")
def list_denials(site: SiteDep, caller: CallerDep, tenant: str, run_id: str) -> list[Denial]:
    return egress.denials(site, caller, tenant, run_id)
