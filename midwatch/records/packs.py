"""Which pack holds which chunk. This only caches the indexes that the packs carry themselves."""

from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

import sqlalchemy as sa

from midwatch.records.database import Transaction
from midwatch.records.schema import Serial, metadata, tenant_column

T = TypeVar("T")
Location = tuple[bytes, int, int]  # A chunk, with its offset and length in a pack.

packs = sa.Table(
    "packs",
    metadata,
    sa.Column("serial", Serial, primary_key=True),
    tenant_column(),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    # Marked for deletion: its chunk rows are gone, but its object may still exist.
    sa.Column("doomed", sa.Boolean, nullable=False, default=False),
    sa.UniqueConstraint("tenant_id", "id"),
)

# An id is a hash under the tenant's own key, so no two tenants share one.
chunks = sa.Table(
    "chunks",
    metadata,
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column(
        "pack",
        sa.BigInteger,
        sa.ForeignKey("packs.serial", ondelete="CASCADE"),
        primary_key=True,
        index=True,
    ),
    sa.Column("start", sa.Integer, nullable=False),
    sa.Column("length", sa.Integer, nullable=False),
    sqlite_with_rowid=False,
)

_LOCATIONS = (
    sa.select(packs.c.id, chunks.c.id, chunks.c.start, chunks.c.length)
    .join_from(chunks, packs)
    .where(chunks.c.id.in_(sa.bindparam("ids", expanding=True)))
)


def add(
    tx: Transaction, tenant_id: str, pack_id: str, size: int, locations: Iterable[Location]
) -> None:
    row = {"tenant_id": tenant_id, "id": pack_id, "size": size}
    serial = tx.execute(sa.insert(packs).returning(packs.c.serial), row).scalar_one()
    rows = [{"id": id_, "pack": serial, "start": at, "length": n} for id_, at, n in locations]
    tx.execute(sa.insert(chunks), rows)


def locate(tx: Transaction, ids: Collection[bytes]) -> Iterator[tuple[str, Location]]:
    """Each pack that holds one of these chunks, and where."""
    for some in _batched(list(ids)):
        for pack_id, chunk, start, length in tx.execute(_LOCATIONS, {"ids": some}).all():
            yield pack_id, (chunk, start, length)


def locations(tx: Transaction, tenant_id: str, pack_id: str) -> list[Location]:
    query = sa.select(chunks.c.id, chunks.c.start, chunks.c.length).join(packs)
    rows = tx.execute(query.where(_named(tenant_id, pack_id)).order_by(chunks.c.start))
    return [(chunk, start, length) for chunk, start, length in rows]


def sizes(tx: Transaction, tenant_id: str, *, marked: bool = False) -> dict[str, int]:
    """The tenant's packs by id, newest first."""
    query = sa.select(packs.c.id, packs.c.size).filter_by(tenant_id=tenant_id, doomed=marked)
    return {row.id: row.size for row in tx.execute(query.order_by(packs.c.serial.desc()))}


def stored_bytes(tx: Transaction, tenant_id: str) -> int:
    query = sa.select(sa.func.sum(packs.c.size)).filter_by(tenant_id=tenant_id, doomed=False)
    return int(tx.scalar(query) or 0)


def mark_for_deletion(tx: Transaction, tenant_id: str, pack_id: str) -> None:
    change = sa.update(packs).where(_named(tenant_id, pack_id)).values(doomed=True)
    serial = tx.scalar(change.returning(packs.c.serial))
    tx.execute(sa.delete(chunks).where(chunks.c.pack == serial))


def remove(tx: Transaction, tenant_id: str, pack_ids: Collection[str]) -> None:
    tx.execute(sa.delete(packs).filter_by(tenant_id=tenant_id).where(packs.c.id.in_(pack_ids)))


def _named(tenant_id: str, pack_id: str) -> sa.ColumnElement[bool]:
    return sa.and_(packs.c.tenant_id == tenant_id, packs.c.id == pack_id)


def _batched(items: list[T], size: int = 4000) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
