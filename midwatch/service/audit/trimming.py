"""Removing the oldest entries of an audit log, in a way that `verify` can tell from tampering."""

from datetime import datetime

from midwatch.model.audit import chain
from midwatch.records import audit
from midwatch.service.audit.verification import last_trim, move_anchor
from midwatch.service.batches import paced_write
from midwatch.service.context import Context

_ENTRIES_PER_TRANSACTION = 1000


def trim(ctx: Context, tenant_id: str, cutoff: datetime) -> None:
    """Remove the entries from before the cutoff. The newest stays, and those of existing runs."""
    with ctx.db.read() as tx:
        oldest = audit.expired(tx, tenant_id, cutoff, limit=1)
        if not oldest or oldest[0].entry["seq"] == audit.newest_seq(tx, tenant_id):
            return
    # This compares the log with its old anchor, which is impossible once that entry is gone.
    anchored = move_anchor(ctx, tenant_id)
    while _trim_some(ctx, tenant_id, cutoff, anchored):
        pass


def _trim_some(ctx: Context, tenant_id: str, cutoff: datetime, anchored: int) -> bool:
    mac = ctx.keyring.of(tenant_id).mac
    with ctx.db.read() as tx:
        earlier = last_trim(ctx, tx, tenant_id)
        expired = audit.expired(tx, tenant_id, cutoff, _ENTRIES_PER_TRANSACTION)
    new = chain.trim_of(mac, earlier, [each for each in expired if each.entry["seq"] < anchored])
    if new is None:
        return False
    with paced_write(ctx, tenant_id) as tx:
        if last_trim(ctx, tx, tenant_id) != earlier:
            return False  # Another worker is trimming this log.
        audit.trim(tx, tenant_id, new)
    return True
