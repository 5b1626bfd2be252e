"""Which tenants have work that waits for the platform."""

from datetime import datetime

import sqlalchemy as sa

from midwatch.model.runs.run import OPEN, Status
from midwatch.records.attempts import attempts
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schedules import windows

_run = runs.c
_DUE = sa.func.coalesce(_run.scheduled_for, _run.queued_at)


def not_admitted(tx: Transaction, before: datetime) -> set[str]:
    """The tenants with a run that was due by then, unless a backlog is being worked off."""
    overdue = (_run.queued_at < before, before > _DUE)
    moving = sa.exists().where(_run.status.in_(OPEN), _run.admitted_at >= before, *overdue)
    if tx.scalar(sa.select(moving)):
        return set()
    waiting = (_run.status == Status.QUEUED, _run.admitted_at.is_(None), *overdue)
    return set(tx.scalars(sa.select(_run.tenant_id).where(*waiting).distinct()))


def without_sandbox(tx: Transaction, before: datetime) -> set[str]:
    """The tenants with a run that got its slot by then, and has no sandbox yet."""
    current = (attempts.c.run_id == _run.id) & (attempts.c.number == _run.attempt)
    query = sa.select(_run.tenant_id).join_from(runs, attempts, current)
    stuck = (attempts.c.sandbox_id.is_(None), attempts.c.placed_at < before)
    return set(tx.scalars(query.where(_run.status == Status.RUNNING, *stuck).distinct()))


def next_work(tx: Transaction) -> dict[str, datetime]:
    """For each tenant that has a schedule or a queued or running run, when the first is due."""
    at_work = _run.status.in_([Status.QUEUED, Status.RUNNING])
    times = sa.union_all(
        sa.select(windows.c.tenant_id, windows.c.cursor),
        sa.select(_run.tenant_id, _DUE).where(at_work),
    ).subquery()
    query = sa.select(times.c.tenant_id, sa.func.min(times.c.cursor)).group_by(times.c.tenant_id)
    return dict(tx.execute(query).all())
