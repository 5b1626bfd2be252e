"""The audit trail: a chain of entries per tenant, and where each chain ends."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.audit.chain import Head, Linked
from midwatch.model.audit.entry import Entry
from midwatch.model.units import format_time
from midwatch.records import statements
from midwatch.records.database import Transaction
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
    sa.Column("baton", sa.LargeBinary, nullable=False),
    sa.Column("anchored", sa.BigInteger, nullable=False, default=0),
)

_BATCH = 1000
# Untyped, so that a row which someone has mangled is reported and does not stop the reading.
_RAW = sa.select(
    audit.c.seq,
    *(sa.cast(audit.c[name], sa.Text) for name in ("time", "actor", "run_id", "kind", "detail")),
    sa.cast(audit.c.link, sa.LargeBinary),
)
_HEADS = sa.select(heads.c.seq, sa.cast(heads.c.baton, sa.LargeBinary))
_NEWEST_FIRST = sa.select(audit.c.seq).order_by(audit.c.seq.desc())


def head(tx: Transaction, tenant_id: str) -> Head:
    return Head(*statements.first(tx, _HEADS, tenant_id=tenant_id) or ())


def newest_seq(tx: Transaction, tenant_id: str) -> int:
    newest = statements.first(tx, _NEWEST_FIRST, tenant_id=tenant_id)
    return int(newest.seq) if newest else 0


def append(tx: Transaction, tenant_id: str, trail: Sequence[Linked], end: Head) -> None:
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
        for entry, link in trail
    ]
    tx.execute(sa.insert(audit), rows)
    statements.put(tx, heads, tenant_id=tenant_id, **end._asdict())


def where(
    tx: Transaction,
    tenant_id: str,
    *conditions: sa.ColumnElement[bool],
    limit: int,
    newest_first: bool = False,
) -> list[Linked]:
    query = _RAW.where(audit.c.tenant_id == tenant_id, *conditions)
    order = audit.c.seq.desc() if newest_first else audit.c.seq
    return [_linked(row) for row in tx.execute(query.order_by(order).limit(limit))]


def whole(tx: Transaction, tenant_id: str) -> Iterator[Linked]:
    batch = where(tx, tenant_id, limit=_BATCH)
    while batch:
        yield from batch
        batch = where(tx, tenant_id, audit.c.seq > batch[-1].entry["seq"], limit=_BATCH)


def unanchored(tx: Transaction) -> list[str]:
    """The tenants whose trail has grown since its head was last put in the bucket."""
    return list(tx.scalars(sa.select(heads.c.tenant_id).where(heads.c.seq != heads.c.anchored)))


def note_anchor(tx: Transaction, tenant_id: str, seq: int) -> None:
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
