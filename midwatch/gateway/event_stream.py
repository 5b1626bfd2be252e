"""Server-sent events, as bytes, so that they can be passed on unchanged."""

import re

EVENT_END = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?(.*?)\r?$\n?", re.MULTILINE)


def take_events(held: bytearray, piece: bytes) -> list[bytes]:
    """The events that this piece completes. What follows the last of them stays in `held`."""
    searched, start, events = max(0, len(held) - 3), 0, []
    held += piece
    for end in [match.end() for match in EVENT_END.finditer(held, searched)]:
        events.append(bytes(held[start:end]))
        start = end
    del held[:start]
    return events


def data_of(event: bytes) -> bytes:
    return b"\n".join(_DATA.findall(event))


def with_data(event: bytes, line: bytes) -> bytes:
    other_fields = _DATA.sub(b"", event).splitlines()
    return b"\n".join([*filter(None, other_fields), b"data: " + line, b"", b""])
