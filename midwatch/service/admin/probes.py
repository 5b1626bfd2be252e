"""What the health checks look at. A probe returns what it found wrong, or raises it."""

from datetime import timedelta

from midwatch.model.health import Finding, Timing, tenants_without_a_host
from midwatch.model.runs.placement import HostCapacity
from midwatch.model.units import format_duration, pluralize
from midwatch.records import hosts, queue, schedules, waits
from midwatch.records.database import Transaction
from midwatch.service import disk
from midwatch.service.context import Context
from midwatch.service.dependencies import builds
from midwatch.service.runs import scheduler

_TEMPORAL_TIMEOUT_SECONDS = 3
_MAX_SCHEDULE_LAG = timedelta(minutes=2)


def records(ctx: Context) -> None:
    with ctx.db.read():
        pass  # Taking a connection makes a round trip: the pool connects or pings.


def s3(ctx: Context) -> None:
    next(ctx.bucket.list("health"), None)


def temporal(ctx: Context) -> None:
    ctx.temporal.check(_TEMPORAL_TIMEOUT_SECONDS)


def disk_room(ctx: Context) -> Finding | None:
    return Finding(shortage) if (shortage := disk.shortage(ctx.settings)) else None


def workers(ctx: Context) -> Finding | None:
    """Some live host has to be able to start a sandbox."""
    with ctx.db.read() as tx:
        live = _live_hosts(ctx, tx)
    if any(host.takes_runs for host in live):
        return None
    return _faults_of(live) or Finding(
        "No worker has reported lately; start one with `midwatch worker`."
    )


def other_hosts(ctx: Context) -> Finding | None:
    """A host that cannot start sandboxes, while another takes the runs; or that has a warning."""
    with ctx.db.read() as tx:
        live = _live_hosts(ctx, tx)
    if any(host.takes_runs for host in live) and (faults := _faults_of(live)):
        return faults
    warnings = [f"Host {host.id}: {host.warning}" for host in live if host.warning]
    return Finding(" ".join(warnings)) if warnings else None


def waiting_runs(ctx: Context) -> Finding | None:
    stall = ctx.settings.stall_timeout
    before = ctx.now() - stall
    with ctx.db.read() as tx:
        waiters = queue.oldest_of_each_tenant(tx)
        limits = scheduler.slot_limits(ctx, waiters)
        taken, live = queue.taken_slots(tx, before), _live_hosts(ctx, tx)
        stalled = {
            "to be admitted": waits.not_admitted(tx, before),
            "for a host": tenants_without_a_host(waiters, taken, live, limits, before),
            "for a sandbox": waits.without_sandbox(tx, before),
        }
    if not (tenant_ids := frozenset[str]().union(*stalled.values())):
        return None
    return Finding(
        f"Runs of {pluralize(len(tenant_ids), 'tenant')} have waited over {format_duration(stall)} "
        f"{' or '.join(what for what, whose in stalled.items() if whose)}; see the workers' logs.",
        tenant_ids,
    )


def stuck_builds(ctx: Context) -> Finding | None:
    with ctx.db.read() as tx:
        stuck = builds.stuck(ctx, tx, _reporting_hosts(ctx, tx))
    if not stuck:
        return None
    return Finding(
        f"There is no progress in {pluralize(len(stuck), 'build')} of dependencies, such as "
        f"{stuck[0].id}; see the workers' logs, and its workflow in Temporal.",
        frozenset(build.tenant_id for build in stuck),
    )


def due_times(ctx: Context) -> Finding | None:
    with ctx.db.read() as tx:
        overdue = schedules.overdue_windows(tx, ctx.now() - _MAX_SCHEDULE_LAG)
    if not overdue:
        return None
    return Finding(
        f"A due time of {pluralize(len(overdue), 'schedule')} has passed without a run; see the "
        "workers' logs.",
        frozenset(window.tenant_id for window in overdue),
    )


def _live_hosts(ctx: Context, tx: Transaction) -> list[HostCapacity]:
    return [host for host in _reporting_hosts(ctx, tx) if not host.draining]


def _reporting_hosts(ctx: Context, tx: Transaction) -> list[HostCapacity]:
    silence = max(Timing(ctx.settings.stall_timeout).host_silence, scheduler.MAX_HOST_SILENCE)
    return hosts.seen_since(tx, ctx.now() - silence)


def _faults_of(live: list[HostCapacity]) -> Finding | None:
    faults = [f"Host {host.id}: {host.fault}" for host in live if host.fault]
    return Finding(" ".join(faults)) if faults else None
