"""Gates: the questions that runs have put to people."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import new_id
from midwatch.records.schema import Time, metadata, run_column, tenant_column

gates = sa.Table(
    "gates",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    tenant_column(),
    run_column(),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("key", sa.Text),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("detail", sa.Text, nullable=False),
    sa.Column("asked_at", Time, nullable=False),
    sa.Column("expires_at", Time, nullable=False),
    sa.Column("reminded", sa.Boolean, nullable=False, default=False),
    sa.Column("decision", sa.Text),
    sa.Column("decided_by", sa.Text),
    sa.Index(None, "run_id", "attempt"),
    sa.Index(None, "decision", "tenant_id"),
)

_OLDEST_FIRST = sa.select(gates).order_by(gates.c.asked_at, gates.c.id)


@dataclass(frozen=True)
class Gate:
    id: str
    tenant_id: str
    run_id: str
    attempt: int
    key: str | None  # The same question, asked again after a restart, finds its gate by this.
    kind: str
    detail: str
    asked_at: datetime
    expires_at: datetime
    reminded: bool
    decision: str | None  # allow, deny, or void once the attempt ended without one.
    decided_by: str | None


def insert(tx: Transaction, **values: Any) -> Gate:
    row = tx.execute(sa.insert(gates).returning(gates), {"id": new_id(), **values}).one()
    return Gate(**row._asdict())


def update(tx: Transaction, gate_id: str, **values: Any) -> Gate:
    return Gate(**statements.update(tx, gates, values, id=gate_id)._asdict())


def matching(tx: Transaction, **equal: Any) -> list[Gate]:
    return [Gate(**row._asdict()) for row in statements.select(tx, _OLDEST_FIRST, **equal)]
