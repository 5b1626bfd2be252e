"""The audit log: a hash chain of entries per tenant, and the head of each chain."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

import sqlalchemy as sa

from midwatch.model.audit.chain import Head, Linked, Trim
from midwatch.model.audit.entry import Entry
from midwatch.model.units import format_time
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import Time, metadata, tenant_column

audit = sa.Table(
    "audit",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("time", Time, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("detail", sa.JSON, nullable=False),
    sa.Column("link", sa.LargeBinary, nullable=False),
    sa.Index(None, "run_id", "seq"),
)

heads = sa.Table(
    "audit_heads",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("seq", sa.BigInteger, nullable=False),
    sa.Column("baton", sa.LargeBinary, nullable=False),  # The chain state.
    sa.Column("anchored", sa.BigInteger, nullable=False, default=0),
)

trims = sa.Table(
    "audit_trims",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("seq", sa.BigInteger, nullable=False),
    sa.Column("link", sa.LargeBinary, nullable=False),
    sa.Column("fault", sa.Text),
    sa.Column("proof", sa.LargeBinary, nullable=False),
)

_BATCH = 1000
# Untyped, so that a corrupted row is reported instead of failing the query.
_RAW = sa.select(
    audit.c.seq,
    *(sa.cast(audit.c[name], sa.Text) for name in ("time", "actor", "run_id", "kind", "detail")),
    sa.cast(audit.c.link, sa.LargeBinary),
)
_HEADS = sa.select(heads.c.seq, sa.cast(heads.c.baton, sa.LargeBinary))
_TRIMS = sa.select(
    sa.cast(trims.c.seq, sa.BigInteger),
    sa.cast(trims.c.link, sa.LargeBinary),
    sa.cast(trims.c.fault, sa.Text),
    sa.cast(trims.c.proof, sa.LargeBinary),
)
_NEWEST_FIRST = sa.select(audit.c.seq).order_by(audit.c.seq.desc())


def head(tx: Transaction, tenant_id: str) -> Head:
    return Head(*statements.first(tx, _HEADS, tenant_id=tenant_id) or ())


def newest_seq(tx: Transaction, tenant_id: str) -> int:
    newest = statements.first(tx, _NEWEST_FIRST, tenant_id=tenant_id)
    return int(newest.seq) if newest else 0


def append(tx: Transaction, tenant_id: str, entries: Sequence[Linked], end: Head) -> None:
    rows = [
        {
            "tenant_id": tenant_id,
            "seq": entry["seq"],
            "time": datetime.fromisoformat(entry["time"]),
            "actor": entry["actor"],
            "run_id": entry["run"],
            "kind": entry["kind"],
            "detail": entry["detail"],
            "link": link,
        }
        for entry, link in entries
    ]
    tx.execute(sa.insert(audit), rows)
    statements.put(tx, heads, tenant_id=tenant_id, seq=end.seq, baton=end.state)


def page(
    tx: Transaction,
    tenant_id: str,
    *,
    limit: int,
    after: int | None = None,
    newest_first: bool = False,
    run_id: str | None = None,
    kind: str | None = None,
    since: datetime | None = None,
) -> list[Linked]:
    query = _RAW.where(audit.c.tenant_id == tenant_id)
    if after is not None:
        query = query.where(audit.c.seq < after if newest_first else audit.c.seq > after)
    if run_id is not None:
        query = query.where(audit.c.run_id == run_id)
    if kind is not None:
        query = query.where((audit.c.kind + ".").startswith(f"{kind}.", autoescape=True))
    if since is not None:
        query = query.where(audit.c.time >= since)
    order = audit.c.seq.desc() if newest_first else audit.c.seq
    return [_linked(row) for row in tx.execute(query.order_by(order).limit(limit))]


def every(tx: Transaction, tenant_id: str) -> Iterator[Linked]:
    after = None
    while batch := page(tx, tenant_id, limit=_BATCH, after=after):
        yield from batch
        after = batch[-1].entry["seq"]


def link_at(tx: Transaction, tenant_id: str, seq: int) -> bytes | None:
    row = statements.first(tx, _RAW, tenant_id=tenant_id, seq=seq)
    return _linked(row).link if row else None


def last_trim(tx: Transaction, tenant_id: str) -> Trim | None:
    row = statements.first(tx, _TRIMS, tenant_id=tenant_id)
    return Trim(*row) if row else None


def expired(tx: Transaction, tenant_id: str, cutoff: datetime, limit: int) -> list[Linked]:
    """The oldest entries, up to the first that is from after the cutoff or of a run that exists."""
    oldest = page(tx, tenant_id, limit=limit)
    run_ids = {entry["run"] for entry, _ in oldest}
    kept = set(tx.scalars(sa.select(runs.c.id).where(runs.c.id.in_(run_ids))))

    def is_expired(linked: Linked) -> bool:
        return linked.entry["run"] not in kept and linked.entry["time"] < format_time(cutoff)

    return list(takewhile(is_expired, oldest))


def trim(tx: Transaction, tenant_id: str, new: Trim) -> None:
    tx.execute(sa.delete(audit).where(audit.c.tenant_id == tenant_id, audit.c.seq <= new.seq))
    statements.put(tx, trims, tenant_id=tenant_id, **new._asdict())


def unanchored(tx: Transaction) -> list[str]:
    """The tenants whose audit log has grown since its head was last put in the bucket."""
    return list(tx.scalars(sa.select(heads.c.tenant_id).where(heads.c.seq != heads.c.anchored)))


def mark_anchored(tx: Transaction, tenant_id: str, seq: int) -> None:
    tx.execute(sa.update(heads).filter_by(tenant_id=tenant_id).values(anchored=seq))


def _linked(row: Sequence[Any]) -> Linked:
    seq, time, actor, run, kind, text, link = row
    try:
        time = format_time(datetime.fromisoformat(time).replace(tzinfo=UTC))
        detail = {**json.loads(text)}
    except (ValueError, TypeError):
        time, detail = format_time(datetime.fromtimestamp(0, UTC)), {"unreadable": text}
    entry = Entry(seq=seq, time=time, actor=actor, run=run, kind=kind, detail=detail)
    return Linked(entry, link)
