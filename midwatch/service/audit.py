"""Writing the audit trail. Each entry's keyed hash covers the entry before it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from midwatch.model.units import format_time
from midwatch.records.audit import audit
from midwatch.records.database import Transaction
from midwatch.service.site import Site

SYSTEM = "midwatch"  # The actor of what no person asked for.

Detail = Mapping[str, Any]


def record(
    site: Site,
    tx: Transaction,
    tenant_id: str,
    actor: str,
    kind: str,
    detail: Detail,
    run_id: str | None = None,
) -> None:
    """Append an entry, in the tenant's transaction that does what it describes."""
    record_many(site, tx, tenant_id, actor, [(kind, detail)], run_id)


def record_many(
    site: Site,
    tx: Transaction,
    tenant_id: str,
    actor: str,
    entries: Iterable[tuple[str, Detail]],
    run_id: str | None = None,
) -> None:
    newest = sa.select(audit.c.seq, audit.c.link).where(audit.c.tenant_id == tenant_id)
    seq, link = tx.execute(newest.order_by(audit.c.seq.desc()).limit(1)).first() or (0, b"")
    key, now, rows = site.keyring.of(tenant_id), site.now(), []
    for kind, detail in entries:
        seq += 1
        row = {"seq": seq, "actor": actor, "run_id": run_id, "kind": kind, "detail": dict(detail)}
        covered = json.dumps({**row, "time": format_time(now)}, sort_keys=True)
        link = key.mac("audit", link + covered.encode())
        rows.append({**row, "tenant_id": tenant_id, "time": now, "link": link})
    if rows:
        tx.execute(sa.insert(audit), rows)
