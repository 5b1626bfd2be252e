"""Incidents: the periods in which a fault concerned a tenant."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.records.database import Transaction
from midwatch.records.schema import Serial, Time, metadata, tenant_column

incidents = sa.Table(
    "incidents",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    tenant_column(),
    sa.Column("topic", sa.Text, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("began_at", Time, nullable=False),
    sa.Column("seen_at", Time, nullable=False),
    sa.Column("ended_at", Time, index=True),
    sa.Index(None, "tenant_id", "ended_at"),
)

_OPEN = incidents.c.ended_at.is_(None)


@dataclass(frozen=True)
class Incident:
    id: int
    tenant_id: str
    topic: str
    cause: str
    began_at: datetime
    seen_at: datetime  # When any process last saw the fault.
    ended_at: datetime | None


def add(tx: Transaction, **values: Any) -> None:
    tx.execute(sa.insert(incidents), values)


def update(tx: Transaction, incident_id: int, **values: Any) -> None:
    tx.execute(sa.update(incidents).filter_by(id=incident_id).values(values))


def all_open(tx: Transaction) -> list[Incident]:
    return _where(tx, _OPEN)


def open_of(tx: Transaction, tenant_id: str) -> list[Incident]:
    return _where(tx, incidents.c.tenant_id == tenant_id, _OPEN)


def of_period(tx: Transaction, tenant_id: str, topic: str, since: datetime) -> list[Incident]:
    """The tenant's incidents that are open or ended since then, oldest first."""
    recent = _OPEN | (incidents.c.ended_at >= since)
    return _where(tx, incidents.c.tenant_id == tenant_id, incidents.c.topic == topic, recent)


def remove_ended(tx: Transaction, tenant_id: str, before: datetime) -> None:
    old = incidents.c.ended_at < before
    tx.execute(sa.delete(incidents).filter_by(tenant_id=tenant_id).where(old))


def _where(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> list[Incident]:
    rows = tx.execute(sa.select(incidents).where(*conditions))
    return sorted((Incident(*row) for row in rows), key=lambda incident: incident.id)
