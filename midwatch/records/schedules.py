"""Schedules: the wanted state of each Temporal Schedule, and the due times that need a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.schedules.cron import Schedule
from midwatch.records import statements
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
    schedule: Schedule | None  # None while the Temporal Schedule waits to be deleted.
    paused: bool
    pause_unsent: bool  # Until `paused` is sent it overrides Temporal; then Temporal leads.
    set_at: datetime | None  # When this was sent to Temporal. None while it is unsent.


@dataclass(frozen=True)
class ScheduleWindow:
    """A period in which a task was on one schedule, and not paused.

    A change or a pause ends the window, which stays until its last due time has a record.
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
    return next(iter(_states(tx, _of(states, tenant_id, task))), None)


def all_states(tx: Transaction) -> list[ScheduleState]:
    return _states(tx)


def unsent_states(tx: Transaction, tenant_id: str | None = None) -> list[ScheduleState]:
    of_tenant = [states.c.tenant_id == tenant_id] if tenant_id else []
    return _states(tx, states.c.set_at.is_(None), *of_tenant)


def paused_tasks(tx: Transaction, tenant_id: str) -> list[str]:
    return [each.task for each in _states(tx, states.c.tenant_id == tenant_id, states.c.paused)]


def states_of(tx: Transaction, tenant_id: str, tasks: Iterable[str]) -> dict[str, ScheduleState]:
    query = sa.select(states).filter_by(tenant_id=tenant_id)
    return {row.task: _state(row) for row in statements.among(tx, query, states.c.task, tasks)}


def put_states(tx: Transaction, changed: Iterable[ScheduleState]) -> None:
    rows = [
        {
            "tenant_id": each.tenant_id,
            "task": each.task,
            "expression": each.schedule and each.schedule.expression,
            "timezone": each.schedule and each.schedule.timezone,
            "paused": each.paused,
            "pause_unsent": each.pause_unsent,
            "set_at": each.set_at,
        }
        for each in changed
    ]
    statements.put_all(tx, states, rows)


def update_state(tx: Transaction, tenant_id: str, task: str, **values: Any) -> None:
    tx.execute(sa.update(states).where(_of(states, tenant_id, task)).values(values))


def remove_state(tx: Transaction, tenant_id: str, task: str) -> None:
    tx.execute(sa.delete(states).where(_of(states, tenant_id, task)))


def window(tx: Transaction, window_id: int) -> ScheduleWindow | None:
    return next(iter(_windows(tx, windows.c.id == window_id)), None)


def windows_of(tx: Transaction, tenant_id: str, task: str) -> list[ScheduleWindow]:
    return _windows(tx, _of(windows, tenant_id, task))


def overdue_windows(tx: Transaction, before: datetime) -> list[ScheduleWindow]:
    """The windows with a due time up to then that is not yet known to have a run."""
    return _windows(tx, windows.c.cursor <= before)


def begin_windows(
    tx: Transaction, tenant_id: str, by_task: Mapping[str, Schedule], now: datetime
) -> None:
    first_due = {schedule: schedule.next_after(now) for schedule in set(by_task.values())}
    rows = [
        {
            "tenant_id": tenant_id,
            "task": task,
            "expression": schedule.expression,
            "timezone": schedule.timezone,
            "cursor": first_due[schedule],
        }
        for task, schedule in by_task.items()
    ]
    if rows:
        tx.execute(sa.insert(windows), rows)


def end_windows(tx: Transaction, tenant_id: str, tasks: Iterable[str], now: datetime) -> None:
    theirs = (windows.c.tenant_id == tenant_id, windows.c.task == sa.bindparam("name"))
    if names := [{"name": task} for task in tasks]:
        end = sa.update(windows).where(*theirs, windows.c.until.is_(None)).values(until=now)
        tx.execute(end, names)
        tx.execute(sa.delete(windows).where(*theirs, windows.c.cursor > windows.c.until), names)


def drop_window(tx: Transaction, tenant_id: str, task: str) -> None:
    """End the open window at its cursor, so that no more of its due times get a run."""
    tx.execute(sa.delete(windows).where(_of(windows, tenant_id, task), windows.c.until.is_(None)))


def advance(tx: Transaction, window: ScheduleWindow, cursor: datetime) -> None:
    if window.covers(cursor):
        tx.execute(sa.update(windows).where(windows.c.id == window.id).values(cursor=cursor))
    else:
        tx.execute(sa.delete(windows).where(windows.c.id == window.id))


def _states(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> list[ScheduleState]:
    return [_state(row) for row in tx.execute(sa.select(states).where(*conditions))]


def _state(row: statements.Row) -> ScheduleState:
    schedule = row.expression and Schedule(row.expression, row.timezone)
    return ScheduleState(
        row.tenant_id, row.task, schedule, row.paused, row.pause_unsent, row.set_at
    )


def _windows(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> list[ScheduleWindow]:
    rows = tx.execute(sa.select(windows).where(*conditions).order_by(windows.c.cursor))
    return [
        ScheduleWindow(
            r.id, r.tenant_id, r.task, Schedule(r.expression, r.timezone), r.cursor, r.until
        )
        for r in rows
    ]


def _of(table: sa.Table, tenant_id: str, task: str) -> sa.ColumnElement[bool]:
    return sa.and_(table.c.tenant_id == tenant_id, table.c.task == task)
