"""Backfills: the due times that each has to run, and how far it has come."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.errors import NotFound
from midwatch.model.pipelines.views import BackfillStatus
from midwatch.model.runs.run import Status
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import new_id, runs
from midwatch.records.schema import Time, metadata
from midwatch.records.tasks import tasks

backfills = sa.Table(
    "backfills",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("tenant_id", sa.Text, nullable=False),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("first", sa.Text, nullable=False),
    sa.Column("last", sa.Text, nullable=False),
    sa.Column("rerun", sa.Boolean, nullable=False, default=False),
    sa.Column("parallel", sa.Integer, nullable=False, default=1),
    sa.Column("params", sa.JSON, nullable=False, default={}),
    sa.Column("times", sa.JSON, nullable=False, default=[]),
    sa.Column("position", sa.Integer, nullable=False, default=0),
    sa.Column("status", sa.Text, nullable=False, default=BackfillStatus.RUNNING, index=True),
    sa.Column("message", sa.Text),
    sa.Column("created_at", Time, nullable=False),
    sa.Column("updated_at", Time, nullable=False),
    sa.ForeignKeyConstraint(
        ["tenant_id", "task"], [tasks.c.tenant_id, tasks.c.name], ondelete="CASCADE"
    ),
    sa.Index(None, "tenant_id", "task", "created_at"),
)

_BACKFILLS = sa.select(backfills)


@dataclass(frozen=True)
class Backfill:
    id: str
    tenant_id: str
    task: str
    actor: str
    first: str  # The days that were asked for.
    last: str
    rerun: bool
    parallel: int
    params: dict[str, str]
    times: list[int]  # In seconds since the epoch.
    position: int  # How many of the times have been started.
    status: str
    message: str | None
    created_at: datetime
    updated_at: datetime

    @property
    def is_running(self) -> bool:
        return self.status == BackfillStatus.RUNNING


def insert(tx: Transaction, now: datetime, **values: Any) -> Backfill:
    row = {"id": new_id(), "created_at": now, "updated_at": now, **values}
    stored = tx.execute(sa.insert(backfills).returning(backfills), row).one()
    return Backfill(**stored._asdict())


def update(tx: Transaction, backfill: Backfill, now: datetime, **values: Any) -> Backfill:
    return Backfill(*statements.update(tx, backfills, values | {"updated_at": now}, id=backfill.id))


def find(tx: Transaction, **equal: Any) -> Backfill | None:
    row = statements.first(tx, _BACKFILLS, **equal)
    return Backfill(*row) if row else None


def named(tx: Transaction, tenant_id: str, backfill_id: str) -> Backfill:
    found = find(tx, tenant_id=tenant_id, id=backfill_id) if backfill_id.isalnum() else None
    if found is None:
        raise NotFound(f"There is no backfill {backfill_id[:40]!r}; check its id.")
    return found


def running(tx: Transaction, **equal: Any) -> list[Backfill]:
    rows = statements.select(tx, _BACKFILLS, status=BackfillStatus.RUNNING, **equal)
    return [Backfill(*row) for row in rows]


def of_task(
    tx: Transaction, tenant_id: str, task: str, after: Backfill | None, limit: int
) -> list[Backfill]:
    """Newest first."""
    order = backfills.c["created_at", "id"]
    query = _BACKFILLS.filter_by(tenant_id=tenant_id, task=task)
    if after:
        query = query.where(sa.tuple_(*order) < (after.created_at, after.id))
    rows = tx.execute(query.order_by(*(column.desc() for column in order)).limit(limit))
    return [Backfill(*row) for row in rows]


def times_with(tx: Transaction, backfill_id: str, statuses: Collection[Status]) -> set[datetime]:
    """The logical times for which the backfill has a run in one of these states."""
    query = sa.select(runs.c.logical_time).filter_by(backfill=backfill_id)
    return set(tx.scalars(query.where(runs.c.status.in_(statuses))))


def tasks_with(tx: Transaction, backfill_id: str, statuses: Collection[Status]) -> set[str]:
    query = sa.select(runs.c.task).filter_by(backfill=backfill_id)
    return set(tx.scalars(query.where(runs.c.status.in_(statuses))))


def remove_ended(tx: Transaction, tenant_id: str, cutoff: datetime) -> None:
    old = (backfills.c.status != BackfillStatus.RUNNING, backfills.c.updated_at < cutoff)
    tx.execute(sa.delete(backfills).filter_by(tenant_id=tenant_id).where(*old))
