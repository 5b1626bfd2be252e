"""Which waiting run starts next, and on which host."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

LONGEST_START = timedelta(seconds=5)  # A slower one is stuck or throttled, and holds up no other.


@dataclass(frozen=True)
class HostCapacity:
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
    tier: str = ""  # Its tenant's present tier.


def next_to_start(
    waiters: Iterable[Waiter],
    taken: Sequence[Slot],
    hosts: Iterable[HostCapacity],
    limits: Mapping[str, int | None],
) -> tuple[Waiter, HostCapacity] | None:
    """Fewest running first, then whoever was served longest ago: a long queue delays its owner."""
    running = Counter(slot.tenant_id for slot in taken)
    rooms = [_room(host, taken) for host in hosts if not host.draining]
    ready = [
        waiter
        for waiter in waiters
        if ((limit := limits[waiter.tenant_id]) is None or running[waiter.tenant_id] < limit)
        and any(room.host.suits(waiter.image, waiter.memory) for room in rooms)
    ]
    # A tenant with a burst of short runs never has many going, and would win every start.
    if _only_starts_are_short(ready, rooms):
        running.clear()

    def turn(waiter: Waiter) -> tuple[int, float, datetime]:
        served = waiter.served_at.timestamp() if waiter.served_at else 0
        return running[waiter.tenant_id], served, waiter.queued_at

    free = [room for room in rooms if room.starts]
    for waiter in sorted(ready, key=turn):
        suited = [room for room in free if room.host.suits(waiter.image, waiter.memory)]
        if roomy := [room for room in suited if waiter.memory <= room.memory]:
            emptiest = min(roomy, key=lambda room: (-room.memory / room.host.memory, room.host.id))
            return waiter, emptiest.host
        # Keep one host clear for it, or a stream of small runs would starve a large one.
        if suited:
            free.remove(max(suited, key=lambda room: room.memory))
    return None


@dataclass(frozen=True)
class _Room:
    """What a host has left."""

    host: HostCapacity
    slots: int
    memory: int
    starts: int


def _room(host: HostCapacity, taken: Iterable[Slot]) -> _Room:
    here = [slot for slot in taken if slot.host_id == host.id]
    slots = max(0, host.slots - len(here))
    starts = slots if host.starts is None else host.starts - sum(slot.starting for slot in here)
    memory = host.memory - sum(slot.memory for slot in here)
    return _Room(host, slots, memory, max(0, min(slots, starts)))


def _only_starts_are_short(waiters: Sequence[Waiter], rooms: Sequence[_Room]) -> bool:
    slots, starts = sum(room.slots for room in rooms), sum(room.starts for room in rooms)
    memory = sum(room.memory for room in rooms if room.slots)
    return starts < len(waiters) <= slots and sum(waiter.memory for waiter in waiters) <= memory
