"""Writing the audit log. Each entry's keyed hash covers the entry before it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from midwatch.model.audit import chain
from midwatch.model.audit.entry import Entry
from midwatch.model.units import format_time
from midwatch.records import audit
from midwatch.records.database import Transaction
from midwatch.service.context import Context

SYSTEM = "midwatch"  # The actor of what Midwatch does by itself.
JOB = "job"  # The actor of a job's requests and system calls.
TEMPORAL = "temporal"  # Any user of Temporal's UI, which does not identify its users.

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
    """Append an entry, in the same write transaction as the change that it describes."""
    record_many(ctx, tx, tenant_id, actor, [(kind, detail)], run_id)


def record_many(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    actor: str,
    entries: Iterable[tuple[str, Detail]],
    run_id: str | None = None,
) -> None:
    mac, time, linked = ctx.keyring.of(tenant_id).mac, format_time(ctx.now()), []
    head = audit.head(tx, tenant_id)
    # If the head was rolled back, break the chain rather than fail every write on a duplicate seq.
    head = head._replace(seq=max(head.seq, audit.newest_seq(tx, tenant_id)))
    for kind, detail in entries:
        stored = json.loads(json.dumps(dict(detail)))  # Hash it as it will be read back from JSON.
        entry = Entry(
            seq=head.seq + 1, time=time, actor=actor, run=run_id, kind=kind, detail=stored
        )
        link = chain.link_of(mac, head.state, entry)
        linked.append(chain.Linked(entry, link))
        head = chain.head_after(mac, entry["seq"], link)
    if linked:
        audit.append(tx, tenant_id, linked, head)
