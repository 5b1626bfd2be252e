"""The keyed hash chain of a tenant's audit log.

An entry's link is a MAC of the entry and the chain state before it. The next state is a MAC of that
link, and only the newest state is stored. So someone without the key who truncates the log cannot
continue the chain from the entry that is now the last. Nor can they remove its oldest entries: a
log that does not begin with entry 1 needs a `Trim`, which has a MAC too.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from midwatch.model.audit.entry import Entry, Fault
from midwatch.model.errors import Invalid
from midwatch.model.units import pluralize

Mac = Callable[[str, bytes], bytes]

BROKEN = "audit.broken"  # The entry kind that records a truncation before the anchor moves on.

_CHECKPOINT = re.compile(r"([1-9][0-9]{0,17}):([0-9a-f]{64})")


class Head(NamedTuple):
    seq: int = 0
    state: bytes = b""


class Checkpoint(NamedTuple):
    """An entry's link, kept outside the database to detect truncation or replacement."""

    seq: int
    link: bytes

    @classmethod
    def read(cls, text: str) -> "Checkpoint":
        if not (match := _CHECKPOINT.fullmatch(text.strip())):
            raise Invalid("That is not an audit log head; give one that `audit verify` printed.")
        return cls(int(match[1]), bytes.fromhex(match[2]))

    def __str__(self) -> str:
        return f"{self.seq}:{self.link.hex()}"


class Linked(NamedTuple):
    entry: Entry
    link: bytes


class Trim(NamedTuple):
    """The newest entry that retention has removed. The chain continues from its link."""

    seq: int
    link: bytes
    fault: str | None  # The first tampering among the removed entries, so that it stays known.
    proof: bytes


def link_of(mac: Mac, state: bytes, entry: Entry) -> bytes:
    return mac("audit link 1", state + json.dumps(entry, sort_keys=True).encode())


def head_after(mac: Mac, seq: int, link: bytes) -> Head:
    # Stored chains depend on this MAC label, so it cannot change.
    return Head(seq, mac("audit baton 1", link))


def authentic(mac: Mac, trim: Trim | None) -> Trim | None:
    """The trim, unless it is forged."""
    return trim if trim and trim == _signed(mac, trim.seq, trim.link, trim.fault) else None


def trim_of(mac: Mac, earlier: Trim | None, expired: Sequence[Linked]) -> Trim | None:
    """The trim that removes these oldest entries, up to the last of them that has a valid link.

    An invalid one may have been backdated, to have retention remove it.
    """
    last, count = _start(mac, earlier), 0
    for position, (entry, link) in enumerate(expired, 1):
        if link == link_of(mac, last.state, entry):
            count = position
        last = head_after(mac, entry["seq"], link)
    if not count:
        return None
    entry, link = expired[count - 1]
    found = faults(mac, expired[:count], head_after(mac, entry["seq"], link), {}, earlier)
    fault = (earlier and earlier.fault) or next((fault["message"] for fault in found), None)
    return _signed(mac, entry["seq"], link, fault)


def faults(
    mac: Mac,
    log: Iterable[Linked],
    head: Head,
    checkpoints: Mapping[str, Checkpoint],
    trim: Trim | None = None,
) -> Iterator[Fault]:
    """Every fault in a log, given oldest first. `checkpoints` is keyed by where each was kept."""
    last, recomputed = _start(mac, trim), None
    if trim:
        if trim.fault:
            yield _fault(trim.seq, f"Among the entries that retention has removed: {trim.fault}")
        yield from _mismatches(checkpoints, trim.seq, trim.link)
    for entry, link in log:
        seq = entry["seq"]
        expected = link_of(mac, last.state, entry)
        if seq > last.seq + 1:
            yield _fault(last.seq + 1, f"{_entries_were(last.seq + 1, seq - 1)} removed.")
        # If only the previous link was altered, this one matches the recomputed state.
        elif link != expected and (
            recomputed is None or link != link_of(mac, recomputed.state, entry)
        ):
            yield _fault(seq, f"Entry {seq} was altered, moved, or written after a cut.")
        elif entry["kind"] == BROKEN:
            lost = pluralize(entry["detail"]["anchored"], "entry", "entries")
            yield _fault(seq, f"Before entry {seq}, a log of {lost} was cut or replaced.")
        yield from _mismatches(checkpoints, seq, link)
        last = head_after(mac, seq, link)
        recomputed = None if link == expected else head_after(mac, seq, expected)
    furthest = max([head.seq, *(checkpoint.seq for checkpoint in checkpoints.values())])
    if furthest > last.seq:
        yield _fault(last.seq + 1, f"{_entries_were(last.seq + 1, furthest)} cut off the end.")
    elif not last.seq:
        yield _fault(1, "Every entry was removed, even that of the tenant's creation.")
    elif trim and last.seq == trim.seq:  # A trim always leaves the newest entry.
        yield _fault(last.seq + 1, f"The entries after {last.seq} were cut off the end.")
    elif head not in (last, recomputed):
        yield _fault(last.seq, f"The audit log did not end with entry {last.seq} as it is now.")


def _start(mac: Mac, trim: Trim | None) -> Head:
    return head_after(mac, trim.seq, trim.link) if trim else Head()


def _signed(mac: Mac, seq: int, link: bytes, fault: str | None) -> Trim:
    return Trim(
        seq, link, fault, mac("audit trim 1", json.dumps([seq, link.hex(), fault]).encode())
    )


def _mismatches(checkpoints: Mapping[str, Checkpoint], seq: int, link: bytes) -> Iterator[Fault]:
    for place, checkpoint in checkpoints.items():
        if checkpoint.seq == seq and checkpoint.link != link:
            yield _fault(seq, f"Entry {seq} is not the one that {place} names.")


def _fault(seq: int, message: str) -> Fault:
    return {"seq": seq, "message": message}


def _entries_were(first: int, last: int) -> str:
    return f"Entry {first} was" if first == last else f"Entries {first} to {last} were"
