"""The tenants, for an operator to step into."""

from fastapi import Response

from midwatch.console.request_context import After, VisitDep
from midwatch.console.routing import Pages
from midwatch.service.tenants import accounts

router = Pages()


@router.get("/tenants")
def list_tenants(visit: VisitDep, after: After = None) -> Response:
    return visit.page("tenants.html", found=accounts.page(visit.ctx, visit.caller, after))
