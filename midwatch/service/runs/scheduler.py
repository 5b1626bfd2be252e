"""Finds the queued run that starts next.

Slots are computed from the rows of active runs, so a crash cannot leak one.
"""

from collections.abc import Iterable
from datetime import timedelta

from midwatch.model.runs.placement import MAX_START, HostCapacity, Waiter, next_to_start
from midwatch.records import hosts, queue
from midwatch.records.database import Transaction
from midwatch.service.billing import tiers
from midwatch.service.context import Context

HOST_HEARTBEAT = timedelta(seconds=5)
MAX_HOST_SILENCE = 3 * HOST_HEARTBEAT  # A host that is silent for longer gets no new work.


def known_hosts(ctx: Context, tx: Transaction) -> list[HostCapacity]:
    """The hosts that have reported within `host_grace`, and so do not count as lost."""
    return hosts.seen_since(tx, ctx.now() - ctx.settings.host_grace)


def slot_limits(ctx: Context, waiters: Iterable[Waiter]) -> dict[str, int | None]:
    """How many runs may be active at once, by tenant id."""
    found = {waiter.tenant_id: tiers.find(ctx, waiter.tier) for waiter in waiters}
    return {tenant_id: tier.concurrent_runs if tier else None for tenant_id, tier in found.items()}


def next_placement(ctx: Context, tx: Transaction) -> tuple[Waiter, str] | None:
    """The run to start, and the id of its host."""
    waiters = queue.oldest_of_each_tenant(tx)
    if not waiters:
        return None
    limits = slot_limits(ctx, waiters)
    taken = queue.taken_slots(tx, starting_since=ctx.now() - MAX_START)
    alive = hosts.seen_since(tx, ctx.now() - MAX_HOST_SILENCE)
    chosen = next_to_start(waiters, taken, alive, limits)
    return chosen and (chosen[0], chosen[1].id)


def can_place(ctx: Context) -> bool:
    """Usually it cannot, and this finds that out without waiting for the write lock."""
    with ctx.db.read() as tx:
        return next_placement(ctx, tx) is not None


def unplaceable(ctx: Context) -> list[Waiter]:
    """Runs at the front of their tenant's queue that no host could run, even when idle."""
    with ctx.db.read() as tx:
        known = known_hosts(ctx, tx)
        waiters = queue.oldest_of_each_tenant(tx) if known else []
    return [w for w in waiters if not any(host.suits(w.image, w.memory) for host in known)]
