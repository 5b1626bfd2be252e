"""API keys, of which only a hash is kept."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.access import Role
from midwatch.records.database import Transaction
from midwatch.records.schema import Time, metadata
from midwatch.records.tenants import tenants

keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    # Null for the roles that span all tenants.
    sa.Column("tenant_id", sa.Text, sa.ForeignKey("tenants.id", ondelete="CASCADE"), index=True),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("label", sa.Text),
    sa.Column("sha256", sa.LargeBinary, nullable=False, unique=True),
    sa.Column("created_at", Time, nullable=False),
    sa.Column("revoked_at", Time),
)

_KEYS = sa.select(
    *keys.c["id", "tenant_id", "role", "label", "created_at", "revoked_at"],
    tenants.c.name.label("tenant"),
).outerjoin(tenants)


@dataclass(frozen=True)
class Key:
    id: str
    tenant_id: str | None
    tenant: str | None
    role: Role
    label: str | None
    created_at: datetime
    revoked_at: datetime | None


def insert(tx: Transaction, key: Key, sha256: bytes) -> None:
    row = {name: value for name, value in vars(key).items() if name in keys.c}
    tx.execute(sa.insert(keys), row | {"sha256": sha256})


def find(tx: Transaction, **equal: Any) -> Key | None:
    query = _KEYS.where(*(keys.c[name] == value for name, value in equal.items()))
    row = tx.execute(query.limit(1)).first()
    return _key(row) if row else None


def of_tenant(tx: Transaction, tenant_id: str | None, after: str, limit: int) -> list[Key]:
    query = _KEYS.where(keys.c.tenant_id == tenant_id, keys.c.id > after)
    return [_key(row) for row in tx.execute(query.order_by(keys.c.id).limit(limit))]


def live_operators(tx: Transaction) -> list[str]:
    return list(tx.scalars(sa.select(keys.c.id).filter_by(role=Role.OPERATOR, revoked_at=None)))


def revoke(tx: Transaction, key_id: str, now: datetime) -> None:
    tx.execute(sa.update(keys).where(keys.c.id == key_id).values(revoked_at=now))


def remove_all(tx: Transaction, tenant_id: str) -> None:
    tx.execute(sa.delete(keys).where(keys.c.tenant_id == tenant_id))


def _key(row: sa.Row[*tuple[Any, ...]]) -> Key:
    values: dict[str, Any] = row._asdict() | {"role": Role(row.role)}
    return Key(**values)
