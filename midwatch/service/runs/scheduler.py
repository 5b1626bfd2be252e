"""Giving slots to waiting runs. A slot is an active run's row, so none can leak."""

from collections.abc import Iterator
from datetime import timedelta
from functools import cache

import sqlalchemy as sa

from midwatch.model.runs.placement import LONGEST_START, Slot, Waiter, next_to_start
from midwatch.model.runs.run import ACTIVE, Attempt, Status
from midwatch.records import attempts, hosts, runs, tenants
from midwatch.records.database import Transaction
from midwatch.records.statements import Query
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.runs import workflow_outbox

HOST_HEARTBEAT = timedelta(seconds=5)

_SCOPE = "slots"
_column, _attempt = runs.runs.c, attempts.attempts.c
_STARTING = sa.exists().where(
    _attempt.run_id == _column.id,
    _attempt.number == _column.attempt,
    _attempt.sandbox_id.is_(None),
    _attempt.placed_at > sa.bindparam("since"),
)
_TAKEN = sa.select(_column.tenant_id, _column.host_id, _column.memory, _STARTING).where(
    _column.status.in_(ACTIVE)
)


def follow_up(ctx: Context, awake: str | None = None) -> None:
    """What comes after any transaction that frees a slot, asks for one or ends a wait.

    `awake` is a run whose workflow is the caller, and so needs no signal.
    """
    promote(ctx, awake)
    workflow_outbox.send_owed(ctx)


def hand_on(ctx: Context) -> None:
    """A sandbox has started, so the next may. Its job is waiting, so this does nothing else."""
    if placed := promote(ctx):
        workflow_outbox.send_owed(ctx, _column.id.in_(placed))


def promote(ctx: Context, awake: str | None = None) -> list[str]:
    placed = []
    while _has_work(ctx):
        # One run to a transaction: with two rows locked it could deadlock with their tenant's.
        with ctx.db.write(_SCOPE) as tx:
            if chosen := _next(ctx, tx):
                _give_slot(ctx, tx, *chosen, awake)
                placed.append(chosen[0].run_id)
    return placed


def wake_stranded(ctx: Context) -> None:
    """Have `admit` refuse a run whose only suitable host has gone, lest it block its tenant."""
    with ctx.db.read() as tx:
        known = hosts.seen_since(tx, ctx.now() - ctx.settings.host_grace)
        waiters = [waiter for waiter, _ in _oldest_of_each_tenant(tx)]
    for waiter in waiters:
        if known and not any(host.suits(waiter.image, waiter.memory) for host in known):
            with ctx.db.write(waiter.tenant_id) as tx:
                runs.update(tx, waiter.run_id, wake_at=ctx.now())


def _has_work(ctx: Context) -> bool:
    """Most calls find nothing to do, and so need not queue behind a writer."""
    with ctx.db.read() as tx:
        return _next(ctx, tx) is not None


def _give_slot(
    ctx: Context, tx: Transaction, waiter: Waiter, host_id: str, awake: str | None
) -> None:
    # On PostgreSQL the tenant's own transaction may have ended this run just now.
    number = tx.execute(
        sa.update(runs.runs)
        .where(_column.id == waiter.run_id, _column.status == Status.QUEUED)
        .values(
            status=Status.RUNNING,
            host_id=host_id,
            attempt=_column.attempt + 1,
            wants_slot=False,
            wake_at=None if waiter.run_id == awake else ctx.now(),
        )
        .returning(_column.attempt)
    ).scalar()
    if number is not None:
        attempts.insert(tx, Attempt(waiter.tenant_id, waiter.run_id, number), host_id, ctx.now())
        hosts.note_turn(tx, waiter.tenant_id, ctx.now())


def _next(ctx: Context, tx: Transaction) -> tuple[Waiter, str] | None:
    waiters = list(_oldest_of_each_tenant(tx))
    if not waiters:
        return None
    taken = [Slot(*row) for row in tx.execute(_TAKEN, {"since": ctx.now() - LONGEST_START})]
    limits = {}
    for waiter, tier_name in waiters:
        tier = tiers.find(ctx, tier_name)
        limits[waiter.tenant_id] = tier.concurrent_runs if tier else None
    alive = hosts.seen_since(tx, ctx.now() - 3 * HOST_HEARTBEAT)
    chosen = next_to_start((waiter for waiter, _ in waiters), taken, alive, limits)
    return chosen and (chosen[0], chosen[1].id)


def _oldest_of_each_tenant(tx: Transaction) -> Iterator[tuple[Waiter, str]]:
    """With the tenant's present tier."""
    for *waiter, tier in tx.execute(_first_in_line()):
        yield Waiter(*waiter), tier


@cache
def _first_in_line() -> Query:
    other, tenant = runs.runs.alias(), tenants.tenants.c
    in_line = (other.c.status == Status.QUEUED, other.c.wants_slot)
    # From one tenant that has a queue to the next, since DISTINCT would walk along each queue.
    lowest = sa.select(sa.func.min(other.c.tenant_id)).where(*in_line)
    queueing = sa.select(lowest.scalar_subquery().label("id")).cte("queueing", recursive=True)
    following = lowest.where(other.c.tenant_id > queueing.c.id).scalar_subquery()
    queueing = queueing.union_all(sa.select(following).where(queueing.c.id.is_not(None)))
    oldest = (
        sa.select(other.c.id)
        .where(*in_line, other.c.tenant_id == tenant.id, other.c.behind.is_(None))
        .order_by(other.c.queued_at, other.c.id)
        .limit(1)
        .correlate(tenants.tenants)
        .scalar_subquery()
    )
    shown = (_column.id, tenant.id, _column.queued_at, _column.image, _column.memory)
    return (
        sa.select(*shown, hosts.turns.c.served_at, tenant.tier)
        .select_from(tenants.tenants.outerjoin(hosts.turns).join(runs.runs, _column.id == oldest))
        .where(tenant.id.in_(sa.select(queueing.c.id)))
    )
