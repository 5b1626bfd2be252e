"""Tenants."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.access import Tenant
from midwatch.model.errors import NotFound
from midwatch.records import statements
from midwatch.records.database import Transaction, upsert
from midwatch.records.schema import Time, metadata

tenants = sa.Table(
    "tenants",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("tier", sa.Text, nullable=False),
    sa.Column("billing_id", sa.Text),
    sa.Column("suspended", sa.Boolean, nullable=False, default=False),
    sa.Column("created_at", Time, nullable=False),
)

_TENANTS = sa.select(tenants)


def find(tx: Transaction, name: str) -> Tenant | None:
    row = statements.first(tx, _TENANTS, name=name)
    return _tenant(row) if row else None


def get(tx: Transaction, tenant_id: str) -> Tenant:
    row = statements.first(tx, _TENANTS, id=tenant_id)
    if row is None:
        raise NotFound("The tenant was removed; `midwatch tenant ls` lists the others.")
    return _tenant(row)


def every(tx: Transaction, after: str = "", limit: int | None = None) -> list[Tenant]:
    query = _TENANTS.where(tenants.c.name > after).order_by(tenants.c.name).limit(limit)
    return [_tenant(row) for row in tx.execute(query)]


def insert(tx: Transaction, tenant: Tenant, now: datetime) -> bool:
    """False if the name is taken."""
    add = upsert(tx, tenants).on_conflict_do_nothing().returning(tenants.c.id)
    return tx.scalar(add, vars(tenant) | {"created_at": now}) is not None


def update(tx: Transaction, tenant_id: str, **values: Any) -> Tenant:
    tx.execute(sa.update(tenants).where(tenants.c.id == tenant_id).values(values))
    return get(tx, tenant_id)


def remove(tx: Transaction, tenant_id: str) -> None:
    """The deletion cascades to every row that belongs to the tenant."""
    tx.execute(sa.delete(tenants).where(tenants.c.id == tenant_id))


def _tenant(row: statements.Row) -> Tenant:
    return Tenant(row.id, row.name, row.tier, row.billing_id, row.suspended)
