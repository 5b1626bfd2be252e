"""Writing the audit trail. Each entry's keyed hash covers the entry before it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from midwatch.model.audit import chain
from midwatch.model.audit.entry import Entry
from midwatch.model.units import format_time
from midwatch.records import audit
from midwatch.records.database import Transaction
from midwatch.service.context import Context

SYSTEM = "midwatch"  # The actor of what no person asked for.

Detail = Mapping[str, Any]


def record(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    actor: str,
    kind: str,
    detail: Detail,
    run_id: str | None = None,
) -> None:
    """Append an entry, in the tenant's transaction that does what it describes."""
    record_many(ctx, tx, tenant_id, actor, [(kind, detail)], run_id)


def record_many(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    actor: str,
    entries: Iterable[tuple[str, Detail]],
    run_id: str | None = None,
) -> None:
    mac, time, trail = ctx.keyring.of(tenant_id).mac, format_time(ctx.now()), []
    head = audit.head(tx, tenant_id)
    # A head that was set back must spoil the chain, not stop the tenant's work on a taken number.
    head = head._replace(seq=max(head.seq, audit.newest_seq(tx, tenant_id)))
    for kind, detail in entries:
        stored = json.loads(json.dumps(dict(detail)))  # The link covers it as it will be read back.
        entry = Entry(
            seq=head.seq + 1, time=time, actor=actor, run=run_id, kind=kind, detail=stored
        )
        link = chain.link_of(mac, head.baton, entry)
        trail.append(chain.Linked(entry, link))
        head = chain.head_after(mac, entry["seq"], link)
    if trail:
        audit.append(tx, tenant_id, trail, head)
