"""Schedules: how each alarm should stand, and which due times are still to be accounted for."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.schedules.cron import Schedule
from midwatch.records.database import Transaction
from midwatch.records.schema import Serial, Time, metadata, tenant_column

states = sa.Table(
    "alarms",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("task", sa.Text, primary_key=True),
    sa.Column("expression", sa.Text),
    sa.Column("timezone", sa.Text),
    sa.Column("paused", sa.Boolean, nullable=False, default=False),
    sa.Column("pause_unsent", sa.Boolean, nullable=False, default=True),
    sa.Column("set_at", Time, index=True),
    sa.Index(None, "tenant_id", "set_at"),
)

windows = sa.Table(
    "spans",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    tenant_column(),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("expression", sa.Text, nullable=False),
    sa.Column("timezone", sa.Text, nullable=False),
    sa.Column("cursor", Time, nullable=False, index=True),
    sa.Column("until", Time),
    sa.Index(None, "tenant_id", "task"),
)


@dataclass(frozen=True)
class ScheduleState:
    tenant_id: str
    task: str
    schedule: Schedule | None  # None while the alarm waits to be deleted.
    paused: bool
    pause_unsent: bool  # Until `paused` is sent it overrules Temporal; from then on it follows.
    set_at: datetime | None  # When Temporal was brought in step. None while it is not.


@dataclass(frozen=True)
class ScheduleWindow:
    """A stretch of time in which a task was on one schedule, and not paused.

    A change or a pause ends the span, which stays until its last due time has a record.
    """

    id: int
    tenant_id: str
    task: str
    schedule: Schedule
    cursor: datetime  # Every due time before this one has its record.
    until: datetime | None

    def covers(self, time: datetime) -> bool:
        return self.cursor <= time and (self.until is None or time <= self.until)


def state(tx: Transaction, tenant_id: str, task: str) -> ScheduleState | None:
    return next(iter(states_where(tx, _of(states, tenant_id, task))), None)


def paused_tasks(tx: Transaction, tenant_id: str) -> list[str]:
    return [
        each.task for each in states_where(tx, states.c.tenant_id == tenant_id, states.c.paused)
    ]


def states_where(
    tx: Transaction, *conditions: sa.ColumnElement[bool], limit: int | None = None
) -> list[ScheduleState]:
    rows = tx.execute(sa.select(states).where(*conditions).limit(limit))
    return [
        ScheduleState(
            row.tenant_id,
            row.task,
            row.expression and Schedule(row.expression, row.timezone),
            row.paused,
            row.pause_unsent,
            row.set_at,
        )
        for row in rows
    ]


def add_state(tx: Transaction, tenant_id: str, task: str) -> None:
    tx.execute(sa.insert(states), {"tenant_id": tenant_id, "task": task})


def update_state(tx: Transaction, tenant_id: str, task: str, **values: Any) -> None:
    tx.execute(sa.update(states).where(_of(states, tenant_id, task)).values(values))


def remove_state(tx: Transaction, tenant_id: str, task: str) -> None:
    tx.execute(sa.delete(states).where(_of(states, tenant_id, task)))


def windows_of(tx: Transaction, tenant_id: str, task: str) -> list[ScheduleWindow]:
    return windows_where(tx, _of(windows, tenant_id, task))


def overdue_windows(
    tx: Transaction, before: datetime, limit: int | None = None
) -> list[ScheduleWindow]:
    """The windows with a due time up to then that is not yet known to have a run."""
    return windows_where(tx, windows.c.cursor <= before, limit=limit)


def windows_where(
    tx: Transaction, *conditions: sa.ColumnElement[bool], limit: int | None = None
) -> list[ScheduleWindow]:
    rows = tx.execute(sa.select(windows).where(*conditions).order_by(windows.c.cursor).limit(limit))
    return [
        ScheduleWindow(
            r.id, r.tenant_id, r.task, Schedule(r.expression, r.timezone), r.cursor, r.until
        )
        for r in rows
    ]


def begin_window(
    tx: Transaction, tenant_id: str, task: str, schedule: Schedule, now: datetime
) -> None:
    tx.execute(
        sa.insert(windows).values(
            tenant_id=tenant_id,
            task=task,
            expression=schedule.expression,
            timezone=schedule.timezone,
            cursor=schedule.next_after(now),
        )
    )


def end_window(tx: Transaction, tenant_id: str, task: str, now: datetime) -> None:
    mine = _of(windows, tenant_id, task)
    tx.execute(sa.update(windows).where(mine, windows.c.until.is_(None)).values(until=now))
    tx.execute(sa.delete(windows).where(mine, windows.c.cursor > windows.c.until))


def drop_window(tx: Transaction, tenant_id: str, task: str) -> None:
    """End the open span where its cursor stands, so that it owes no more records."""
    tx.execute(sa.delete(windows).where(_of(windows, tenant_id, task), windows.c.until.is_(None)))


def advance(tx: Transaction, span: ScheduleWindow, cursor: datetime) -> None:
    if span.covers(cursor):
        tx.execute(sa.update(windows).where(windows.c.id == span.id).values(cursor=cursor))
    else:
        tx.execute(sa.delete(windows).where(windows.c.id == span.id))


def _of(table: sa.Table, tenant_id: str, task: str) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.tenant_id == tenant_id, table.c.task == task)
