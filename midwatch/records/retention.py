"""Which runs and revisions have expired, and what has to be remembered once they are removed."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from midwatch.model.runs.run import Trigger
from midwatch.records import environments, notifications
from midwatch.records.backfills import backfills
from midwatch.records.database import Transaction, upsert
from midwatch.records.runs import runs
from midwatch.records.schedules import windows
from midwatch.records.schema import Time, metadata, tenant_column
from midwatch.records.tasks import revisions, tasks

states = sa.Table(
    "retention",
    metadata,
    tenant_column(primary_key=True),
    # The latest due time of a removed run. Every due time up to it has had its run.
    sa.Column("last_due_at", Time),
    # How many batches have removed trees since the packs were last swept.
    sa.Column("unswept", sa.BigInteger, nullable=False, default=0),
    sa.Column("sweep_after", Time),
)

used_keys = sa.Table(
    "used_request_keys",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("request_key", sa.Text, primary_key=True),
    sa.Column("run_id", sa.Text, nullable=False),
    sa.Column("delivered_at", Time),  # Only for a webhook's delivery id, which expires.
    sa.Index(None, "tenant_id", "delivered_at"),
)

# A run can be cancelled before its workflow arrives. Without the row, that would start a new run.
_LATEST_WORKFLOW = timedelta(days=30)
_LATEST_REDELIVERY = timedelta(days=30)
_MAX_CLOCK_SKEW = timedelta(minutes=15)


class ExpiredRun(NamedTuple):
    id: str
    task: str
    request_key: str | None
    due_at: datetime | None
    trigger: str
    queued_at: datetime


def expired_runs(tx: Transaction, tenant_id: str, cutoff: datetime, limit: int) -> list[ExpiredRun]:
    """Runs that ended before the cutoff and that nothing will look for, oldest first."""
    run, other = runs.c, runs.alias().c
    query = sa.select(*run[ExpiredRun._fields]).where(
        run.tenant_id == tenant_id,
        run.finished_at < cutoff,
        run.workflow_id.is_(None)
        | run.workflow_run_id.is_not(None)
        | (run.finished_at < cutoff - _LATEST_WORKFLOW),
        # A join reads the runs of its parents, and a backfill counts its failures from its runs.
        ~sa.exists().where(other.pipeline == run.pipeline, other.finished_at.is_(None)),
        ~sa.exists().where(backfills.c.id == run.backfill),
        run.id.not_in(notifications.runs_with_unsent_results(tenant_id)),
    )
    cursor = sa.select(sa.func.min(windows.c.cursor)).filter_by(tenant_id=tenant_id)
    if unchecked := tx.scalar(cursor):  # An earlier due time may still lack its run.
        query = query.where(run.due_at.is_(None) | (run.due_at < unchecked))
    return [ExpiredRun(*row) for row in tx.execute(query.order_by(run.finished_at).limit(limit))]


def remove_runs(tx: Transaction, tenant_id: str, expired: Sequence[ExpiredRun]) -> None:
    """The deletion cascades to attempts, gates, snapshots and the gateway's rows."""
    tx.execute(sa.delete(runs).where(runs.c.id.in_([run.id for run in expired])))
    keys = [
        {
            "request_key": run.request_key,
            "run_id": run.id,
            "delivered_at": run.queued_at if run.trigger == Trigger.WEBHOOK else None,
        }
        for run in expired
        if run.request_key
    ]
    if keys:
        tx.execute(sa.insert(used_keys).values(tenant_id=tenant_id), keys)
    due = filter(None, (last_due_at(tx, tenant_id), *(run.due_at for run in expired)))
    _update(tx, tenant_id, last_due_at=max(due, default=None))


def remove_delivery_ids(tx: Transaction, tenant_id: str, cutoff: datetime, limit: int) -> bool:
    """Remove up to `limit` that no sender repeats any more. Returns whether that was all."""
    old = sa.select(used_keys.c.request_key).filter_by(tenant_id=tenant_id)
    old = old.where(used_keys.c.delivered_at < cutoff - _LATEST_REDELIVERY).limit(limit)
    ours = sa.delete(used_keys).filter_by(tenant_id=tenant_id)
    return tx.execute(ours.where(used_keys.c.request_key.in_(old))).rowcount < limit


def remove_one_offs(
    tx: Transaction, tenant_id: str, names: Collection[str], cutoff: datetime
) -> None:
    """Remove those of these tasks that are one-off, have no run, and were not approved lately."""
    has_run = sa.exists().where(runs.c.tenant_id == tenant_id, runs.c.task == tasks.c.name)
    not_approved = tasks.c.approved_at.is_(None) | (tasks.c.approved_at < cutoff)
    one_offs = sa.delete(tasks).filter_by(tenant_id=tenant_id, one_off=True)
    tx.execute(one_offs.where(tasks.c.name.in_(names), not_approved, ~has_run))


def last_due_at(tx: Transaction, tenant_id: str) -> datetime | None:
    due: datetime | None = tx.scalar(sa.select(states.c.last_due_at).filter_by(tenant_id=tenant_id))
    return due


def run_of_used_key(tx: Transaction, tenant_id: str, key: str) -> str | None:
    query = sa.select(used_keys.c.run_id).filter_by(tenant_id=tenant_id, request_key=key)
    run_id: str | None = tx.scalar(query)
    return run_id


def unused_revisions(tx: Transaction, tenant_id: str, cutoff: datetime) -> list[str]:
    """Those from before the cutoff that no task, build or run has. This may read all its runs."""
    old = sa.select(revisions.c.digest).filter_by(tenant_id=tenant_id)
    replaced = set(tx.scalars(old.where(revisions.c.created_at < cutoff)))
    replaced -= _digests_of_tasks_and_builds(tx, tenant_id)
    return list(replaced and replaced - _digests_of_runs(tx, runs.c.tenant_id == tenant_id))


def remove_revisions(
    tx: Transaction, tenant_id: str, digests: Collection[str], unused_at: datetime
) -> None:
    """Remove these revisions, except any that has come into use again since `unused_at`."""
    in_use = _digests_of_tasks_and_builds(tx, tenant_id)
    in_use |= _digests_of_runs(tx, runs.c.id.in_(ended_since_or_open(tenant_id, unused_at)))
    ours = sa.delete(revisions).filter_by(tenant_id=tenant_id)
    tx.execute(ours.where(revisions.c.digest.in_(set(digests) - in_use)))


def ended_since_or_open(tenant_id: str, moment: datetime) -> sa.CompoundSelect[str]:
    """A subquery for the ids of the runs that may have changed since then, on any host's clock."""
    ids = sa.select(runs.c.id).filter_by(tenant_id=tenant_id)
    ended = ids.where(runs.c.finished_at >= moment - _MAX_CLOCK_SKEW)
    return sa.union_all(ended, ids.filter_by(finished_at=None))


def ended_since(tx: Transaction, tenant_id: str, since: datetime) -> tuple[int, datetime | None]:
    """How many runs have ended since then, and when the first of them did."""
    query = sa.select(sa.func.count(), sa.func.min(runs.c.finished_at))
    count, first = tx.execute(
        query.where(runs.c.tenant_id == tenant_id, runs.c.finished_at >= since)
    ).one()
    return count, first


def request_sweep(tx: Transaction, tenant_id: str) -> None:
    _update(tx, tenant_id, unswept=states.c.unswept + 1)


def due_sweep_requests(tx: Transaction, tenant_id: str, now: datetime) -> int:
    """How many requests a sweep would answer, or 0 while the next one has to wait."""
    due = states.c.sweep_after.is_(None) | (states.c.sweep_after <= now)
    return tx.scalar(sa.select(states.c.unswept).filter_by(tenant_id=tenant_id).where(due)) or 0


def postpone_sweep(tx: Transaction, tenant_id: str, until: datetime) -> None:
    _update(tx, tenant_id, sweep_after=until)


def mark_swept(tx: Transaction, tenant_id: str, requests: int) -> None:
    """Clear the requests, unless there are more by now."""
    tx.execute(sa.update(states).filter_by(tenant_id=tenant_id, unswept=requests).values(unswept=0))


def _update(tx: Transaction, tenant_id: str, **values: object) -> None:
    tx.execute(upsert(tx, states).on_conflict_do_nothing(), {"tenant_id": tenant_id})
    tx.execute(sa.update(states).filter_by(tenant_id=tenant_id).values(values))


def _digests_of_tasks_and_builds(tx: Transaction, tenant_id: str) -> set[str]:
    query = sa.select(tasks.c.digest, tasks.c.approved_digest).filter_by(tenant_id=tenant_id)
    building = tx.scalars(environments.revisions_being_built(tenant_id))
    return {*building, *(digest for row in tx.execute(query) for digest in row if digest)}


def _digests_of_runs(tx: Transaction, condition: sa.ColumnElement[bool]) -> set[str]:
    query = sa.select(runs.c.digest, runs.c.pending_digest).where(condition).distinct()
    return {digest for row in tx.execute(query) for digest in row if digest}
