"""Log segments and skills that no row refers to any more, until their objects are deleted."""

from collections.abc import Collection

import sqlalchemy as sa

from midwatch.records.database import Transaction
from midwatch.records.schema import metadata, tenant_column

unused_blobs = sa.Table(
    "unused_blobs",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
)


def add(tx: Transaction, tenant_id: str, names: Collection[str]) -> None:
    if names:
        tx.execute(sa.insert(unused_blobs), [{"tenant_id": tenant_id, "name": n} for n in names])


def some(tx: Transaction, tenant_id: str, limit: int) -> list[str]:
    query = sa.select(unused_blobs.c.name).filter_by(tenant_id=tenant_id)
    return list(tx.scalars(query.limit(limit)))


def remove(tx: Transaction, tenant_id: str, names: Collection[str]) -> None:
    ours = sa.delete(unused_blobs).filter_by(tenant_id=tenant_id)
    tx.execute(ours.where(unused_blobs.c.name.in_(names)))
