"""The audit trail."""

from fastapi import Response

from midwatch.console.routing import Pages
from midwatch.console.visit import After, VisitDep
from midwatch.service import trail

router = Pages()


@router.get("/audit")
def show_trail(
    visit: VisitDep, run: str | None = None, kind: str | None = None, after: After = None
) -> Response:
    found = trail.listing(*visit.asking, run=run, kind=kind, newest_first=not run, after=after)
    return visit.page("audit.html", found=found, run=run, kind=kind, verdict=None)


@router.form("/audit/verify")
def verify(visit: VisitDep) -> Response:
    found, verdict = trail.listing(*visit.asking, newest_first=True), trail.verify(*visit.asking)
    return visit.page("audit.html", found=found, run=None, kind=None, verdict=verdict)
