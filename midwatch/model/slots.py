"""Which waiting run starts next, and on which host."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Host:
    id: str
    memory: int
    slots: int
    images: list[str]
    draining: bool
    seen_at: datetime
    starts: int | None = None  # How many sandboxes it starts at once. None is any number.

    def suits(self, image: str, memory: int) -> bool:
        """Whether it could run this when it has nothing else to do."""
        return image in self.images and memory <= self.memory

    def takes_more(self, busy: int, starting: int) -> bool:
        return not self.draining and busy < self.slots and starting < (self.starts or self.slots)


@dataclass(frozen=True)
class Slot:
    tenant_id: str
    host_id: str
    memory: int
    starting: bool = False  # Its sandbox is on its way.


@dataclass(frozen=True)
class Waiter:
    """The oldest waiting run of a tenant."""

    run_id: str
    tenant_id: str
    queued_at: datetime
    image: str
    memory: int
    served_at: datetime | None = None  # When its tenant last got a slot.


def next_to_start(
    waiters: Iterable[Waiter],
    taken: Sequence[Slot],
    hosts: Iterable[Host],
    limits: Mapping[str, int | None],
) -> tuple[Waiter, Host] | None:
    """Fewest running first, then whoever was served longest ago: a long queue delays its owner."""
    running = Counter(slot.tenant_id for slot in taken)
    busy = Counter(slot.host_id for slot in taken)
    starting = Counter(slot.host_id for slot in taken if slot.starting)
    used: Counter[str] = Counter()
    for slot in taken:
        used[slot.host_id] += slot.memory
    free = [host for host in hosts if host.takes_more(busy[host.id], starting[host.id])]

    def turn(waiter: Waiter) -> tuple[int, float, datetime]:
        served = waiter.served_at.timestamp() if waiter.served_at else 0
        return running[waiter.tenant_id], served, waiter.queued_at

    for waiter in sorted(waiters, key=turn):
        limit = limits[waiter.tenant_id]
        if limit is not None and running[waiter.tenant_id] >= limit:
            continue
        suited = [host for host in free if host.suits(waiter.image, waiter.memory)]
        if roomy := [host for host in suited if used[host.id] + waiter.memory <= host.memory]:
            return waiter, min(roomy, key=lambda host: (used[host.id] / host.memory, host.id))
        # Keep one host clear for it, or a stream of small runs would starve a large one.
        if suited:
            free.remove(max(suited, key=lambda host: host.memory - used[host.id]))
    return None
