"""Sealed secrets, and which tenant made which object under a shared key."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from midwatch.records import statements
from midwatch.records.database import Transaction, upsert
from midwatch.records.schema import Time, metadata, tenant_column

SHARED = "shared"  # The owner of an operator's key.

_OBJECTS_KEPT = timedelta(days=30)

secrets = sa.Table(
    "secrets",
    metadata,
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    # Same as `owner` unless that is SHARED, so that the row is deleted with its tenant.
    sa.Column("tenant_id", sa.Text, sa.ForeignKey("tenants.id", ondelete="CASCADE")),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    sa.Column("revision", sa.Text, nullable=False),
    sa.Column("set_at", Time, nullable=False),
    sa.Column("set_by", sa.Text, nullable=False),
    sa.Column("refreshing_until", Time),
)

provider_objects = sa.Table(
    "provider_objects",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("host", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("made_at", Time, nullable=False),
    sa.Index(None, "tenant_id", "made_at"),
)


@dataclass(frozen=True)
class SecretRow:
    owner: str
    name: str
    tenant_id: str | None
    sealed: bytes
    revision: str
    set_at: datetime
    set_by: str
    refreshing_until: datetime | None  # A lock, held by the run that refreshes the OAuth token.


def find(tx: Transaction, owner: str, name: str) -> SecretRow | None:
    row = tx.execute(sa.select(secrets).filter_by(owner=owner, name=name)).first()
    return SecretRow(**row._asdict()) if row else None


def usable(
    tx: Transaction, tenant_id: str, names: Collection[str] | None = None
) -> dict[str, SecretRow]:
    """The tenant's secrets and the shared ones. Its own hides a shared one of the same name."""
    query = sa.select(secrets).where(secrets.c.owner.in_((tenant_id, SHARED)))
    if names is not None:
        query = query.where(secrets.c.name.in_(names))
    rows = tx.execute(query.order_by(secrets.c.owner == tenant_id))
    return {row.name: SecretRow(**row._asdict()) for row in rows}


def count(tx: Transaction, owner: str) -> int:
    return tx.execute(sa.select(sa.func.count()).where(secrets.c.owner == owner)).scalar_one()


def put(tx: Transaction, row: SecretRow) -> None:
    statements.put(tx, secrets, **vars(row))


def update(tx: Transaction, row: SecretRow, **values: Any) -> None:
    tx.execute(sa.update(secrets).filter_by(owner=row.owner, name=row.name).values(values))


def remove(tx: Transaction, row: SecretRow) -> None:
    tx.execute(sa.delete(secrets).filter_by(owner=row.owner, name=row.name))


def claim(tx: Transaction, tenant_id: str, host: str, ids: Collection[str], now: datetime) -> None:
    mine = provider_objects.c.tenant_id == tenant_id
    tx.execute(
        sa.delete(provider_objects).where(mine, provider_objects.c.made_at < now - _OBJECTS_KEPT)
    )
    rows = [{"tenant_id": tenant_id, "host": host, "id": one, "made_at": now} for one in ids]
    tx.execute(upsert(tx, provider_objects).on_conflict_do_nothing(), rows)


def claimed(tx: Transaction, tenant_id: str, host: str, ids: Collection[str]) -> set[str]:
    query = sa.select(provider_objects.c.id).filter_by(tenant_id=tenant_id, host=host)
    return set(tx.scalars(query.where(provider_objects.c.id.in_(ids))))
