"""The audit log."""

from typing import Annotated

from fastapi import Query, Response

from midwatch.console.request_context import After, RequestContext, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.audit.entry import Entry
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.units import pluralize
from midwatch.service.audit import audit_entries, verification

router = Pages()

_MAX_SEARCHED = 20_000  # Entries for one page. The link to the next page continues the search.


@router.get("/audit")
def show_audit_log(
    req: RequestDep,
    run: str | None = None,
    kind: str | None = None,
    q: Annotated[str, Query(max_length=200)] = "",
    after: After = None,
) -> Response:
    words = q.casefold().split()
    found = audit_entries.listing(
        *req.service_args,
        run=run,
        kind=kind,
        newest_first=not run,
        after=after,
        limit=_MAX_SEARCHED if words else PAGE_SIZE,
    )
    found = _matching(req, found, words) if words else found
    return req.page("audit.html", found=found, run=run, kind=kind, q=q)


@router.form("/audit/verify")
def verify(req: RequestDep) -> Response:
    result = verification.verify(*req.service_args)
    count, trimmed = pluralize(result["entries"], "entry", "entries"), result["trimmed"]
    removed = f", after the {trimmed:,} that retention has removed" if trimmed else ""
    intact = f"The audit log is intact: {count}{removed}. Its head is `{result['head']}`"
    problems = [("bad", problem["message"]) for problem in result["problems"]]
    return req.redirect("audit", notice=req.notice(*problems or [("good", intact)]))


def _matching(req: RequestContext, page: Page[Entry], words: list[str]) -> Page[Entry]:
    """The search is over what the page shows, which the database does not have."""
    found = []
    for entry in page["items"]:
        parts = (req.people(entry["actor"]), entry["actor"], entry["kind"], entry["run"] or "")
        shown = " ".join([*parts, req.describe(entry)]).casefold()
        if all(word in shown for word in words):
            found.append(entry)
            if len(found) == PAGE_SIZE:
                return {"items": found, "next": str(entry["seq"])}
    return {"items": found, "next": page["next"]}
