"""Which waiting run starts next, and on which host."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

MAX_START = timedelta(seconds=5)  # A slower sandbox start is stuck, and no longer delays others.


@dataclass(frozen=True)
class HostCapacity:
    id: str
    memory: int
    slots: int
    images: list[str]
    draining: bool
    seen_at: datetime
    starts: int | None = None  # How many sandboxes it starts at once. None is any number.
    fault: str | None = None  # Why it cannot start a sandbox now.
    disk: int | None = None  # What its sandboxes may write together. None is any amount.
    warning: str | None = None  # A recent fault that is over, and that the operator should know of.

    @property
    def takes_runs(self) -> bool:
        return not self.draining and self.fault is None

    def suits(self, image: str, memory: int) -> bool:
        """Whether it could run this when it has nothing else to do."""
        return image in self.images and memory <= self.memory


@dataclass(frozen=True)
class Slot:
    tenant_id: str
    host_id: str
    memory: int
    starting: bool = False  # Its sandbox is being started.
    disk: int = 0


@dataclass(frozen=True)
class Waiter:
    """The oldest waiting run of a tenant."""

    run_id: str
    tenant_id: str
    queued_at: datetime
    image: str
    memory: int
    served_at: datetime | None = None  # When its tenant last got a slot.
    tier: str = ""  # Its tenant's present tier.
    disk: int = 0  # What its task used last time.


def next_to_start(
    waiters: Iterable[Waiter],
    taken: Sequence[Slot],
    hosts: Iterable[HostCapacity],
    limits: Mapping[str, int | None],
) -> tuple[Waiter, HostCapacity] | None:
    """Fewest running first, then least recently served: a long queue delays only itself."""
    running = Counter(slot.tenant_id for slot in taken)
    capacities = [_free(host, taken) for host in hosts if host.takes_runs]
    ready = [
        waiter
        for waiter in waiters
        if ((limit := limits[waiter.tenant_id]) is None or running[waiter.tenant_id] < limit)
        and any(free.host.suits(waiter.image, waiter.memory) for free in capacities)
    ]
    # A tenant with a burst of short runs never has many running, and would win every start.
    if _limited_by_starts_only(ready, capacities):
        running.clear()

    def priority(waiter: Waiter) -> tuple[int, float, datetime]:
        served = waiter.served_at.timestamp() if waiter.served_at else 0
        return running[waiter.tenant_id], served, waiter.queued_at

    available = [free for free in capacities if free.starts]
    for waiter in sorted(ready, key=priority):
        suited = [
            free
            for free in available
            if free.host.suits(waiter.image, waiter.memory) and free.has_disk(waiter.disk)
        ]
        if fitting := [free for free in suited if waiter.memory <= free.memory]:
            emptiest = min(
                fitting, key=lambda free: (-free.memory / free.host.memory, free.host.id)
            )
            return waiter, emptiest.host
        # Keep one host clear for it, or a stream of small runs would starve a large one.
        if suited:
            available.remove(max(suited, key=lambda free: free.memory))
    return None


@dataclass(frozen=True)
class _Free:
    """What a host has left."""

    host: HostCapacity
    slots: int
    memory: int
    starts: int
    disk_taken: int

    def has_disk(self, size: int) -> bool:
        """`size` is only an estimate, so any size fits while no other run has reserved disk."""
        if self.host.disk is None or not size or not self.disk_taken:
            return True
        return self.disk_taken + size <= self.host.disk


def _free(host: HostCapacity, taken: Iterable[Slot]) -> _Free:
    here = [slot for slot in taken if slot.host_id == host.id]
    slots = max(0, host.slots - len(here))
    starts = slots if host.starts is None else host.starts - sum(slot.starting for slot in here)
    memory = host.memory - sum(slot.memory for slot in here)
    return _Free(host, slots, memory, max(0, min(slots, starts)), sum(slot.disk for slot in here))


def _limited_by_starts_only(waiters: Sequence[Waiter], capacities: Sequence[_Free]) -> bool:
    slots, starts = sum(free.slots for free in capacities), sum(free.starts for free in capacities)
    memory = sum(free.memory for free in capacities if free.slots)
    return starts < len(waiters) <= slots and sum(waiter.memory for waiter in waiters) <= memory
