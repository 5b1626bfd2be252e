"""The queue of runs that wait for a slot, and the slots that are taken."""

from datetime import datetime
from functools import cache

import sqlalchemy as sa

from midwatch.model.runs.placement import Slot, Waiter
from midwatch.model.runs.run import ACTIVE, Status
from midwatch.records import statements
from midwatch.records.attempts import attempts
from midwatch.records.database import Transaction
from midwatch.records.disk_needs import disk_needs
from midwatch.records.runs import runs
from midwatch.records.schema import Time, metadata, tenant_column
from midwatch.records.tenants import tenants

# When each tenant was last given a slot.
last_served = sa.Table(
    "turns",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("served_at", Time, nullable=False),
)

_STARTING = sa.exists().where(
    attempts.c.run_id == runs.c.id,
    attempts.c.number == runs.c.attempt,
    attempts.c.sandbox_id.is_(None),
    attempts.c.placed_at > sa.bindparam("since"),
)
_DISK = sa.func.coalesce(
    sa.select(disk_needs.c.size)
    .where(disk_needs.c.tenant_id == runs.c.tenant_id, disk_needs.c.task == runs.c.task)
    .scalar_subquery(),
    0,
)
_TAKEN = sa.select(runs.c.tenant_id, runs.c.host_id, runs.c.memory, _STARTING, _DISK).where(
    runs.c.status.in_(ACTIVE), runs.c.host_id.is_not(None)
)


def taken_slots(tx: Transaction, starting_since: datetime) -> list[Slot]:
    """A slot counts as starting if it was given after that time and has no sandbox yet."""
    return [Slot(*row) for row in tx.execute(_TAKEN, {"since": starting_since})]


def oldest_of_each_tenant(tx: Transaction) -> list[Waiter]:
    return [Waiter(*row) for row in tx.execute(_first_in_line())]


def length(tx: Transaction, tenant_id: str, at_most: int) -> int:
    """How many of the tenant's runs are queued, those for a later time included."""
    queued = sa.select(runs.c.status).filter_by(status=Status.QUEUED, tenant_id=tenant_id)
    counted = sa.select(sa.func.count()).select_from(queued.limit(at_most).subquery())
    return tx.execute(counted).scalar_one()


def mark_served(tx: Transaction, tenant_id: str, now: datetime) -> None:
    statements.put(tx, last_served, tenant_id=tenant_id, served_at=now)


@cache
def _first_in_line() -> statements.Query:
    other, tenant = runs.alias(), tenants.c
    in_line = (other.c.status == Status.QUEUED, other.c.wants_slot)
    # A skip scan over the tenants that have a queue, since DISTINCT would read every queued run.
    lowest = sa.select(sa.func.min(other.c.tenant_id)).where(*in_line)
    queueing = sa.select(lowest.scalar_subquery().label("id")).cte("queueing", recursive=True)
    following = lowest.where(other.c.tenant_id > queueing.c.id).scalar_subquery()
    queueing = queueing.union_all(sa.select(following).where(queueing.c.id.is_not(None)))
    oldest = (
        sa.select(other.c.id)
        .where(*in_line, other.c.tenant_id == tenant.id, other.c.behind.is_(None))
        .order_by(other.c.queued_at, other.c.id)
        .limit(1)
        .correlate(tenants)
    )
    # A backfill's run starts only when no other run of its tenant waits.
    urgent = oldest.where(other.c.backfill.is_(None))
    first = sa.func.coalesce(urgent.scalar_subquery(), oldest.scalar_subquery())
    shown = (runs.c.id, tenant.id, runs.c.queued_at, runs.c.image, runs.c.memory)
    return (
        sa.select(*shown, last_served.c.served_at, tenant.tier, _DISK)
        .select_from(tenants.outerjoin(last_served).join(runs, runs.c.id == first))
        .where(tenant.id.in_(sa.select(queueing.c.id)))
    )
