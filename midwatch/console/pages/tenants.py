"""The tenants, for an operator to switch between."""

from fastapi import Response

from midwatch.console.request_context import After, RequestDep
from midwatch.console.routing import Pages
from midwatch.service.tenants import accounts

router = Pages()


@router.get("/tenants")
def list_tenants(req: RequestDep, after: After = None) -> Response:
    return req.page("tenants.html", found=accounts.page(req.ctx, req.caller, after))
