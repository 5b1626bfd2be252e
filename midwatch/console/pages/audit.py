"""The audit log."""

from fastapi import Response

from midwatch.console.request_context import After, RequestDep
from midwatch.console.routing import Pages
from midwatch.service.audit import audit_entries, verification

router = Pages()


@router.get("/audit")
def show_audit_log(
    req: RequestDep, run: str | None = None, kind: str | None = None, after: After = None
) -> Response:
    found = audit_entries.listing(
        *req.service_args, run=run, kind=kind, newest_first=not run, after=after
    )
    return req.page("audit.html", found=found, run=run, kind=kind, result=None)


@router.form("/audit/verify")
def verify(req: RequestDep) -> Response:
    found, result = (
        audit_entries.listing(*req.service_args, newest_first=True),
        verification.verify(*req.service_args),
    )
    return req.page("audit.html", found=found, run=None, kind=None, result=result)
