"""Reading the audit trail, checking it, and anchoring its end outside the database."""

from datetime import datetime
from itertools import islice

import structlog

from midwatch.model.access import Caller, Right
from midwatch.model.audit import chain
from midwatch.model.audit.chain import Checkpoint
from midwatch.model.audit.entry import Entry, Fault, Verification
from midwatch.model.errors import Damaged, Invalid, NotFound
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.records import audit as records
from midwatch.records import runs
from midwatch.records.database import Transaction
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.storage import layout

_log = structlog.get_logger()
_column = records.audit.c

_MAX_PROBLEMS = 100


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
    """A `kind` such as `gate` also stands for those below it, such as `gate.asked`."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    conditions = []
    if kind is not None:
        if not (kind.isascii() and kind.replace(".", "_").isidentifier()):
            raise Invalid(
                f"{kind[:80]!r} is no kind of entry; give one like gate or task.approved."
            )
        conditions.append((_column.kind + ".").startswith(f"{kind}.", autoescape=True))
    if since is not None:
        conditions.append(_column.time >= since)
    if after is not None:
        if not (after.isascii() and after.isdecimal() and len(after) < 19):
            raise Invalid("`after` is not an entry's number; pass `next` of the page before.")
        conditions.append(_column.seq < int(after) if newest_first else _column.seq > int(after))
    with ctx.db.read() as tx:
        if run is not None:
            conditions.append(_column.run_id == runs.named(tx, tenant.id, run).id)
        found = records.where(
            tx, tenant.id, *conditions, limit=limit + 1, newest_first=newest_first
        )
    return page_of([linked.entry for linked in found], limit, lambda entry: str(entry["seq"]))


def verify(ctx: Context, caller: Caller, tenant_name: str, head: str | None = None) -> Verification:
    """`head` is that of an earlier verification, which the trail must still contain."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    pins = {} if head is None else {"the head that you gave": Checkpoint.read(head)}
    problems: list[Fault] = []
    try:
        anchor = _anchor_of(ctx, tenant.id)  # First, or it could be newer than the trail as read.
    except Damaged:
        anchor = None
        problems.append({"seq": 1, "message": "The trail's anchor in the bucket is damaged."})
    if anchor:
        pins["the anchor in the bucket"] = anchor
    mac = ctx.keyring.of(tenant.id).mac
    with ctx.db.read() as tx:
        found = chain.faults(mac, records.whole(tx, tenant.id), records.head(tx, tenant.id), pins)
        problems += islice(found, _MAX_PROBLEMS)
        newest = _newest(tx, tenant.id)
    return {
        "ok": not problems,
        "entries": newest.seq,
        "head": str(newest),
        "anchored": anchor.seq if anchor else None,
        "problems": problems,
    }


def anchor(ctx: Context) -> None:
    """Copy the end of each trail that has grown to the bucket, beyond the database's reach."""
    with ctx.db.read() as tx:
        tenant_ids = records.unanchored(tx)
    for tenant_id in tenant_ids:
        try:
            _move_anchor(ctx, tenant_id)
        except NotFound:
            continue  # The tenant was removed just now.
        except Damaged as error:
            _log.warning("audit_anchor_damaged", tenant_id=tenant_id, error=str(error))


def _move_anchor(ctx: Context, tenant_id: str) -> None:
    old = _anchor_of(ctx, tenant_id)
    with ctx.db.read() as tx:
        there = records.where(tx, tenant_id, _column.seq == old.seq, limit=1) if old else []
        new = _newest(tx, tenant_id)
    if old and [linked.link for linked in there] != [old.link]:
        # The old anchor is the only sign of this, so the trail itself must now keep it.
        with ctx.db.write(tenant_id) as tx:
            audit_log.record(
                ctx, tx, tenant_id, audit_log.SYSTEM, chain.BROKEN, {"anchored": old.seq}
            )
            new = _newest(tx, tenant_id)
    if new.seq:
        name = _name(tenant_id)
        ctx.bucket.put(name, ctx.keyring.of(tenant_id).seal(name, str(new).encode()))
    with ctx.db.write(tenant_id) as tx:
        records.note_anchor(tx, tenant_id, new.seq)


def _anchor_of(ctx: Context, tenant_id: str) -> Checkpoint | None:
    key, name = ctx.keyring.of(tenant_id), _name(tenant_id)
    try:
        return Checkpoint.read(key.open(name, ctx.bucket.get(name)).decode())
    except NotFound:
        return None


def _newest(tx: Transaction, tenant_id: str) -> Checkpoint:
    last = records.where(tx, tenant_id, limit=1, newest_first=True)
    return Checkpoint(last[0].entry["seq"], last[0].link) if last else Checkpoint(0, b"")


def _name(tenant_id: str) -> str:
    # Not among the blobs: a backup copies those after the records, and it would be ahead of them.
    return f"{layout.tenant(tenant_id)}audit-anchor"
