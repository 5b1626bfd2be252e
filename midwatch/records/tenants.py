"""Tenants."""

from typing import Any

import sqlalchemy as sa

from midwatch.model.access import Tenant
from midwatch.model.errors import NotFound
from midwatch.records.database import Transaction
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


def find(tx: Transaction, name: str) -> Tenant | None:
    row = tx.execute(sa.select(tenants).where(tenants.c.name == name)).first()
    return _tenant(row) if row else None


def get(tx: Transaction, tenant_id: str) -> Tenant:
    row = tx.execute(sa.select(tenants).where(tenants.c.id == tenant_id)).first()
    if row is None:
        raise NotFound("The tenant was removed; `midwatch tenant ls` lists the others.")
    return _tenant(row)


def every(tx: Transaction) -> list[Tenant]:
    return [_tenant(row) for row in tx.execute(sa.select(tenants).order_by(tenants.c.name))]


def _tenant(row: sa.Row[Any]) -> Tenant:
    return Tenant(row.id, row.name, row.tier, row.billing_id, row.suspended)
