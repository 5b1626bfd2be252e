"""Verifying the audit log, and anchoring its head in the bucket."""

from itertools import islice

import structlog

from midwatch.model.access import Caller, Right
from midwatch.model.audit import chain
from midwatch.model.audit.chain import Checkpoint
from midwatch.model.audit.entry import Fault, Verification
from midwatch.model.errors import Damaged, NotFound
from midwatch.records import audit
from midwatch.records.database import Transaction
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.storage import layout

_log = structlog.get_logger()

_MAX_PROBLEMS = 100


def verify(ctx: Context, caller: Caller, tenant_name: str, head: str | None = None) -> Verification:
    """`head` is a checkpoint from an earlier verification, which the log must still contain."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    given = None if head is None else Checkpoint.read(head)
    checkpoints = {"the head that you gave": given} if given else {}
    problems: list[Fault] = []
    try:
        anchor = _anchor_of(ctx, tenant.id)  # Read before the log, so that it cannot be newer.
    except Damaged:
        anchor = None
        problems.append({"seq": 1, "message": "The audit log's anchor in the bucket is damaged."})
    if anchor:
        checkpoints["the anchor in the bucket"] = anchor
    mac = ctx.keyring.of(tenant.id).mac
    with ctx.db.read() as tx:
        log, end = audit.every(tx, tenant.id), audit.head(tx, tenant.id)
        trim = last_trim(ctx, tx, tenant.id)
        problems += islice(chain.faults(mac, log, end, checkpoints, trim), _MAX_PROBLEMS)
        newest = _newest(tx, tenant.id)
    trimmed, warnings = trim.seq if trim else 0, []
    if given and given.seq < trimmed:
        warnings.append(
            f"The head that you gave was not checked: it names entry {given.seq}, and retention "
            f"has removed the entries up to {trimmed}; verify more often than the tier's keep_runs."
        )
    return {
        "ok": not problems,
        "entries": max(0, newest.seq - trimmed),
        "head": str(newest),
        "anchored": anchor.seq if anchor else None,
        "problems": problems,
        "trimmed": trimmed,
        "warnings": warnings,
    }


def last_trim(ctx: Context, tx: Transaction, tenant_id: str) -> chain.Trim | None:
    """A forged trim is ignored, so the entries that it covers are reported as removed."""
    return chain.authentic(ctx.keyring.of(tenant_id).mac, audit.last_trim(tx, tenant_id))


def anchor(ctx: Context) -> None:
    """Copy each changed head to the bucket, where write access to the database cannot alter it."""
    with ctx.db.read() as tx:
        tenant_ids = audit.unanchored(tx)
    for tenant_id in tenant_ids:
        try:
            move_anchor(ctx, tenant_id)
        except NotFound:
            continue  # The tenant was removed just now.
        except Damaged as error:
            _log.warning("audit_anchor_damaged", tenant_id=tenant_id, error=str(error))


def move_anchor(ctx: Context, tenant_id: str) -> int:
    """Returns the number of the entry that is now anchored."""
    old = _anchor_of(ctx, tenant_id)
    with ctx.db.read() as tx:
        link = audit.link_at(tx, tenant_id, old.seq) if old else None
        new, trim = _newest(tx, tenant_id), last_trim(ctx, tx, tenant_id)
    # A slow worker may have put back an anchor whose entry was trimmed since.
    if old and link != old.link and not (trim and old.seq <= trim.seq):
        # The old anchor is the only evidence, so record the break before overwriting it.
        with ctx.db.write(tenant_id) as tx:
            audit_log.record(
                ctx, tx, tenant_id, audit_log.SYSTEM, chain.BROKEN, {"anchored": old.seq}
            )
            new = _newest(tx, tenant_id)
    if new.seq:
        name = _name(tenant_id)
        ctx.bucket.put(name, ctx.keyring.of(tenant_id).seal(name, str(new).encode()))
    with ctx.db.write(tenant_id) as tx:
        audit.mark_anchored(tx, tenant_id, new.seq)
    return new.seq


def _anchor_of(ctx: Context, tenant_id: str) -> Checkpoint | None:
    key, name = ctx.keyring.of(tenant_id), _name(tenant_id)
    try:
        return Checkpoint.read(key.open(name, ctx.bucket.get(name)).decode())
    except NotFound:
        return None


def _newest(tx: Transaction, tenant_id: str) -> Checkpoint:
    last = audit.page(tx, tenant_id, limit=1, newest_first=True)
    return Checkpoint(last[0].entry["seq"], last[0].link) if last else Checkpoint(0, b"")


def _name(tenant_id: str) -> str:
    # Not a blob: a backup copies blobs after the records, so its anchor would be ahead of its log.
    return f"{layout.tenant(tenant_id)}audit-anchor"
