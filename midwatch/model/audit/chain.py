"""The keyed hash chain of a tenant's audit trail.

An entry's link covers the entry and the baton that was handed to it, and the next baton is a keyed
hash of that link. Only the newest baton is stored. So whoever cuts entries off the end, without
the key, cannot go on from the entry that is now the last.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from midwatch.model.audit.entry import Entry, Fault
from midwatch.model.errors import Invalid

Mac = Callable[[str, bytes], bytes]

BROKEN = "audit.broken"  # The kind of entry that notes a cut, before the anchor moves past it.

_PIN = re.compile(r"([1-9][0-9]{0,17}):([0-9a-f]{64})")


class Head(NamedTuple):
    seq: int = 0
    baton: bytes = b""


class Checkpoint(NamedTuple):
    """An entry's link, kept somewhere other than the trail."""

    seq: int
    link: bytes

    @classmethod
    def read(cls, text: str) -> "Checkpoint":
        if not (match := _PIN.fullmatch(text.strip())):
            raise Invalid("That is no head of a trail; give one that `audit verify` printed.")
        return cls(int(match[1]), bytes.fromhex(match[2]))

    def __str__(self) -> str:
        return f"{self.seq}:{self.link.hex()}"


class Linked(NamedTuple):
    entry: Entry
    link: bytes


def link_of(mac: Mac, baton: bytes, entry: Entry) -> bytes:
    return mac("audit link 1", baton + json.dumps(entry, sort_keys=True).encode())


def head_after(mac: Mac, seq: int, link: bytes) -> Head:
    return Head(seq, mac("audit baton 1", link))


def faults(
    mac: Mac, trail: Iterable[Linked], head: Head, pins: Mapping[str, Checkpoint]
) -> Iterator[Fault]:
    """All that is wrong with a trail, given in order. `pins` are named by where they were kept."""
    last, mended = Head(), None
    for entry, link in trail:
        seq = entry["seq"]
        expected = link_of(mac, last.baton, entry)
        if seq > last.seq + 1:
            yield _fault(last.seq + 1, f"{_span(last.seq + 1, seq - 1)} removed.")
        # If only the link before was altered, the baton that it should have given still fits.
        elif link != expected and (mended is None or link != link_of(mac, mended.baton, entry)):
            yield _fault(seq, f"Entry {seq} was altered, moved, or written after a cut.")
        elif entry["kind"] == BROKEN:
            lost = entry["detail"]["anchored"]
            yield _fault(seq, f"Before entry {seq}, a trail of {lost} entries was cut or replaced.")
        for place, pin in pins.items():
            if pin.seq == seq and pin.link != link:
                yield _fault(seq, f"Entry {seq} is not the one that {place} names.")
        last = head_after(mac, seq, link)
        mended = None if link == expected else head_after(mac, seq, expected)
    furthest = max([head.seq, *(pin.seq for pin in pins.values())])
    if furthest > last.seq:
        yield _fault(last.seq + 1, f"{_span(last.seq + 1, furthest)} cut off the end.")
    elif not last.seq:
        yield _fault(1, "Every entry was removed, even that of the tenant's creation.")
    elif head not in (last, mended):
        yield _fault(last.seq, f"The trail did not end with entry {last.seq} as it is now.")


def _fault(seq: int, message: str) -> Fault:
    return {"seq": seq, "message": message}


def _span(first: int, last: int) -> str:
    return f"Entry {first} was" if first == last else f"Entries {first} to {last} were"
