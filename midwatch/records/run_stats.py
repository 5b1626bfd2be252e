"""Read-only queries over runs, for reports, metrics and notifications."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain

import sqlalchemy as sa

from midwatch.model.runs.run import OPEN, Status, Trigger
from midwatch.records import runs
from midwatch.records.database import Transaction
from midwatch.records.runs import Run

_BATCH = 1000
_run = runs.runs.c


def open_by_status(tx: Transaction) -> dict[Status, int]:
    query = sa.select(_run.status, sa.func.count()).where(_run.status.in_(sorted(OPEN)))
    return {Status(status): count for status, count in tx.execute(query.group_by(_run.status))}


def oldest_queued(tx: Transaction) -> datetime | None:
    """When the longest-waiting run was admitted. One scheduled for later is not waiting yet."""
    waiting = (_run.status == Status.QUEUED, _run.admitted_at.is_not(None))
    oldest: datetime | None = tx.scalar(sa.select(sa.func.min(_run.admitted_at)).where(*waiting))
    return oldest


def of_period(tx: Transaction, tenant_id: str, since: datetime, now: datetime) -> Iterator[Run]:
    """The runs that ended since then, or are open and not scheduled for later. Oldest first."""
    due = sa.func.coalesce(_run.scheduled_for, _run.queued_at) <= now
    query = sa.select(_run.queued_at, _run.id).where(_run.tenant_id == tenant_id)
    # Two queries, sorted here, or the database would scan the tenant's whole history.
    conditions = (_run.finished_at >= since, _run.finished_at.is_(None) & due)
    ids = [run_id for _, run_id in sorted(chain(*(tx.execute(query.where(c)) for c in conditions)))]
    for start in range(0, len(ids), _BATCH):
        yield from runs.with_ids(tx, ids[start : start + _BATCH])


def failure_streak(tx: Transaction, run: Run) -> int:
    """How many of the task's other runs failed, or were refused unattended, since it succeeded."""
    of_task = (_run.tenant_id == run.tenant_id, _run.task == run.task, runs.NOT_A_TRY)
    others = (*of_task, _run.id != run.id, _run.backfill.is_(None))
    success = runs.where(tx, *others, _run.status == Status.SUCCEEDED, limit=1, newest_first=True)
    unattended = (_run.trigger != Trigger.API) | _run.scheduled_for.is_not(None)
    failed = (_run.status == Status.FAILED) | ((_run.status == Status.REFUSED) & unattended)
    query = sa.select(sa.func.count()).where(*others, failed)
    if success:
        # Runs may end out of order. The bound on `queued_at` only keeps this on the index.
        since = success[0].queued_at - timedelta(days=1)
        query = query.where(_run.finished_at > success[0].finished_at, _run.queued_at > since)
    return tx.execute(query).scalar_one()
