"""The audit trail."""

from fastapi import Response

from midwatch.console.request_context import After, VisitDep
from midwatch.console.routing import Pages
from midwatch.service.audit import audit_entries, verification

router = Pages()


@router.get("/audit")
def show_trail(
    visit: VisitDep, run: str | None = None, kind: str | None = None, after: After = None
) -> Response:
    found = audit_entries.listing(
        *visit.asking, run=run, kind=kind, newest_first=not run, after=after
    )
    return visit.page("audit.html", found=found, run=run, kind=kind, verdict=None)


@router.form("/audit/verify")
def verify(visit: VisitDep) -> Response:
    found, verdict = (
        audit_entries.listing(*visit.asking, newest_first=True),
        verification.verify(*visit.asking),
    )
    return visit.page("audit.html", found=found, run=None, kind=None, verdict=verdict)
