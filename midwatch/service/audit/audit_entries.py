"""Listing the entries of the audit log."""

from datetime import datetime

from midwatch.model.access import Caller, Right
from midwatch.model.audit.entry import Entry
from midwatch.model.errors import Invalid
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.records import audit, runs
from midwatch.service import access
from midwatch.service.context import Context


def listing(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    *,
    run: str | None = None,
    kind: str | None = None,
    since: datetime | None = None,
    newest_first: bool = False,
    after: str | None = None,
    limit: int = PAGE_SIZE,
) -> Page[Entry]:
    """A `kind` such as `gate` also matches those below it, such as `gate.asked`."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    if kind is not None and not (kind.isascii() and kind.replace(".", "_").isidentifier()):
        raise Invalid(f"{kind[:80]!r} is not a kind of entry; give one like gate or task.approved.")
    if after is not None and not (after.isascii() and after.isdecimal() and len(after) < 19):
        raise Invalid("`after` is not an entry's number; pass `next` of the page before.")
    with ctx.db.read() as tx:
        found = audit.page(
            tx,
            tenant.id,
            limit=limit + 1,
            after=None if after is None else int(after),
            newest_first=newest_first,
            run_id=None if run is None else runs.named(tx, tenant.id, run).id,
            kind=kind,
            since=since,
        )
    return page_of([linked.entry for linked in found], limit, lambda entry: str(entry["seq"]))
