"""Routes for the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit
from midwatch.model.audit.entry import Entry, Verification
from midwatch.model.fields import Instant
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.service.audit import audit_entries, verification

router = APIRouter(prefix=TENANT, tags=["audit"])


@router.get("/audit")
def list_audit_entries(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    run: str | None = None,
    kind: Annotated[str | None, Query(examples=["gate", "task.approved"])] = None,
    since: Instant | None = None,
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[Entry]:
    """Oldest first. `after` is an entry's `seq`."""
    return audit_entries.listing(
        ctx, caller, tenant, run=run, kind=kind, since=since, after=after, limit=limit
    )


@router.post("/audit/verify")
def verify_audit_trail(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    head: Annotated[str | None, Query(description="`head` of an earlier verification.")] = None,
) -> Verification:
    """Find entries that were altered, moved, removed or cut off the end."""
    return verification.verify(ctx, caller, tenant, head)
