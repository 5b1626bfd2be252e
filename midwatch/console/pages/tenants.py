"""The tenants, for an operator to step into."""

from fastapi import Response

from midwatch.console.routing import Pages
from midwatch.console.visit import After, VisitDep
from midwatch.service import tenants

router = Pages()


@router.get("/tenants")
def list_tenants(visit: VisitDep, after: After = None) -> Response:
    return visit.page("tenants.html", found=tenants.page(visit.site, visit.caller, after))
