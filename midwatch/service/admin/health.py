"""The health checks. `/readyz`, `doctor`, the metrics, the monitor ping and alerts all use them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from weakref import WeakKeyDictionary

from midwatch.model.access import Caller, Right
from midwatch.model.errors import MidwatchError
from midwatch.model.health import Fault, Finding, Health, Impact
from midwatch.model.runs.run import OPEN, Status
from midwatch.records import backups, run_stats, tenants
from midwatch.service.admin import probes, regular_backup
from midwatch.service.admin.single_flight import Call, SingleFlight
from midwatch.service.background import log_failure
from midwatch.service.context import Context
from midwatch.service.runs import scheduler

DEADLINE_SECONDS = 4


@dataclass(frozen=True)
class Check:
    name: str
    impact: Impact
    summary: str  # What tenants are told if it fails.
    probe: Callable[[Context], Finding | None]
    reads_records: bool = False


# To add a check, write its probe and list it here.
CHECKS = (
    Check("records", Impact.API, "The database does not answer.", probes.records),
    Check("s3", Impact.API, "The file store does not answer.", probes.s3),
    Check("temporal", Impact.API, "Temporal does not answer.", probes.temporal),
    Check("disk", Impact.WORK, "The server's disk is full.", probes.disk_room),
    Check("workers", Impact.WORK, "No host can start a sandbox.", probes.workers, True),
    Check("hosts", Impact.OPERATOR, "A host has a problem.", probes.other_hosts, True),
    Check("runs", Impact.WORK, "Runs wait too long to start.", probes.waiting_runs, True),
    Check("builds", Impact.WORK, "Dependencies do not get installed.", probes.stuck_builds, True),
    Check("schedules", Impact.WORK, "Scheduled runs are late.", probes.due_times, True),
    Check("backup", Impact.OPERATOR, "A backup failed or is late.", regular_backup.probe, True),
)


@dataclass(frozen=True)
class Load:
    runs: dict[Status, int]
    longest_wait: float
    hosts: int
    last_backup: datetime | None


_flights = WeakKeyDictionary[Context, dict[str, SingleFlight[Finding | None]]]()
_latest = WeakKeyDictionary[Context, Health]()


def examine(ctx: Context) -> Health:
    """Run all checks at once. This returns within the deadline, whatever hangs."""
    flights = _flights.setdefault(ctx, {check.name: SingleFlight() for check in CHECKS})
    calls = {check: flights[check.name].join(partial(_probe, ctx, check)) for check in CHECKS}
    findings = {check: _await(check, call) for check, call in calls.items()}
    if any(finding for check, finding in findings.items() if check.name == "records"):
        findings = {check: each for check, each in findings.items() if not check.reads_records}
    found = _latest[ctx] = Health(
        [check.name for check in findings],
        [Fault(c.name, c.impact, c.summary, finding) for c, finding in findings.items() if finding],
    )
    return found


def describe(ctx: Context, caller: Caller) -> list[str]:
    """What this caller may know of the faults that the latest round of checks found."""
    found = _latest.get(ctx, Health([], []))
    if found.faults and found.api_serves:  # Then the checks are quick, and the fault may be over.
        found = examine(ctx)
    if caller.may(Right.OPERATE):
        return [f"{fault.summary} {fault.finding.detail}" for fault in found.faults]
    tenant = None
    if caller.tenant and any(fault.finding.tenant_ids for fault in found.faults):
        with ctx.db.read() as tx:
            tenant = tenants.find(tx, caller.tenant)
    return [
        fault.summary for fault in found.faults if fault.concerns(tenant.id if tenant else None)
    ]


def load(ctx: Context) -> Load:
    now = ctx.now()
    with ctx.db.read() as tx:
        counts, oldest = run_stats.open_by_status(tx), run_stats.oldest_queued(tx)
        alive = scheduler.known_hosts(ctx, tx)
        plan = backups.plan(tx)
    return Load(
        runs={status: counts.get(status, 0) for status in sorted(OPEN)},
        longest_wait=(now - (oldest or now)).total_seconds(),
        hosts=sum(host.takes_runs for host in alive),
        last_backup=plan.taken_at if plan else None,
    )


def _probe(ctx: Context, check: Check) -> Finding | None:
    try:
        return check.probe(ctx)
    except (MidwatchError, OSError) as error:
        return Finding(str(error))
    except Exception as error:
        log_failure(error, check=check.name)
        return Finding(f"The check `{check.name}` raised {type(error).__name__}; see the log.")


def _await(check: Check, call: Call[Finding | None]) -> Finding | None:
    try:
        return call.result(DEADLINE_SECONDS)
    except TimeoutError:
        return Finding(
            f"The check `{check.name}` got no answer within {DEADLINE_SECONDS}s; "
            "run `midwatch doctor` to find the cause."
        )
