"""Health: whether an installation gets its work done, and whom it concerns if it does not."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto

from midwatch.model.runs.placement import HostCapacity, Slot, Waiter


class Impact(Enum):
    """What it means when a check fails."""

    API = auto()  # Work stops, and the API cannot serve either.
    WORK = auto()  # Work stops.
    OPERATOR = auto()  # Work goes on, but the operator has something to fix.


@dataclass(frozen=True)
class Finding:
    """What a probe found wrong."""

    detail: str  # Cause and remedy. It may name addresses and paths, so only operators see it.
    tenant_ids: frozenset[str] | None = None  # Whose work it stops. None is every tenant's.


@dataclass(frozen=True)
class Fault:
    """A check that fails."""

    check: str
    impact: Impact
    summary: str  # A sentence that any tenant may read.
    finding: Finding

    @property
    def stops_work(self) -> bool:
        return self.impact is not Impact.OPERATOR

    def concerns(self, tenant_id: str | None) -> bool:
        only = self.finding.tenant_ids
        return self.stops_work and (only is None or tenant_id in only)


@dataclass(frozen=True)
class Health:
    checked: Sequence[str]  # A check that needs the database is left out while that fails.
    faults: Sequence[Fault]

    @property
    def api_serves(self) -> bool:
        return not any(fault.impact is Impact.API for fault in self.faults)

    @property
    def work_gets_done(self) -> bool:
        return not any(fault.stops_work for fault in self.faults)

    def fault(self, check: str) -> Fault | None:
        return next((fault for fault in self.faults if fault.check == check), None)


@dataclass(frozen=True)
class Timing:
    """Every delay in finding and reporting a fault, as a share of the setting `stall_timeout`."""

    stall: timedelta  # How long a run may wait on the platform, or a part may hang.

    @property
    def interval(self) -> timedelta:
        """Between two rounds of checks."""
        return self.stall / 12

    @property
    def confirm(self) -> timedelta:
        """How long a fault has to last before anyone is notified."""
        return self.stall / 4

    @property
    def clear(self) -> timedelta:
        """How long a fault has to be gone before its incident ends."""
        return self.stall / 2

    @property
    def host_silence(self) -> timedelta:
        """How long a live host may go without a heartbeat."""
        return self.stall / 2


def tenants_without_a_host(
    waiters: Iterable[Waiter],
    taken: Sequence[Slot],
    hosts: Iterable[HostCapacity],
    limits: Mapping[str, int | None],
    queued_before: datetime,
) -> set[str]:
    """The tenants whose next run has waited since then, for no reason that resolves itself.

    Such reasons are the tenant's own limit, and a host that suits the run but is busy with others.
    """
    running = Counter(slot.tenant_id for slot in taken)
    in_use = {slot.host_id for slot in taken}
    busy = [host for host in hosts if host.takes_runs and host.id in in_use]
    return {
        waiter.tenant_id
        for waiter in waiters
        if waiter.queued_at < queued_before
        and ((limit := limits[waiter.tenant_id]) is None or running[waiter.tenant_id] < limit)
        and not any(host.suits(waiter.image, waiter.memory) for host in busy)
    }
