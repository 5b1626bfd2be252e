"""Validates messages from a guest. They are untrusted: the job may have taken over the agent."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from midwatch.model.files.entry import Entry, Kind
from midwatch.model.text.escape import visible
from midwatch.sandbox.types import Ask, Unsupported
from midwatch.sandbox_image import protocol
from midwatch.sandbox_image.protocol import Item, Message, Skipped
from midwatch.sandbox_image.wire import ProtocolError

_MAX_ITEMS = 2_000_000
_MAX_TOTAL_PATH_BYTES = 256 * 1024 * 1024
_KINDS = {kind.value: kind for kind in Kind}
_GATES: tuple[Literal["install", "pipe_to_shell", "command"], ...] = (
    "install",
    "pipe_to_shell",
    "command",
)
_TOKEN = re.compile(r"eyJ[\w-]{8,}(\.[\w-]*){0,2}")
_INT64 = range(-(2**63), 2**63)


def path(claimed: bytes) -> bytes:
    """Check that a path is normalized and stays inside the workspace."""
    names = claimed.split(b"/")
    if (
        len(claimed) > protocol.MAX_PATH_BYTES
        or b"\0" in claimed
        or any(name in (b"", b".", b"..") or len(name) > 255 for name in names)
    ):
        raise ProtocolError("sent an invalid path")
    return claimed


def entry(item: Message) -> Entry:
    if not isinstance(item, Item):
        raise ProtocolError(f"sent {type(item).__name__} in place of a file")
    kind = _KINDS.get(item.kind)
    if kind is Kind.FILE:
        valid = 0 <= item.size < 2**63 and len(item.sha256) in (0, 32) and not item.target
    else:
        valid = not item.size and not item.sha256 and bool(item.target) == (kind is Kind.LINK)
    valid = valid and len(item.target) < 4096 and b"\0" not in item.target
    if not kind or not valid or not 0 <= item.mode <= 0o777 or item.mtime_ns not in _INT64:
        raise ProtocolError("sent an invalid file entry")
    return Entry(
        path(item.path), kind, item.mode, item.mtime_ns, item.size, item.sha256, item.target
    )


def tree(messages: Iterable[Message]) -> Iterator[Entry | Unsupported]:
    """Check a listing: each path comes once and after its folder, so none is below a symlink."""
    is_folder, size = {b"": True}, 0
    for message in messages:
        found: Entry | Unsupported
        if isinstance(message, Skipped):
            found = Unsupported(path(message.path), text(message.reason, 60))
        else:
            found = entry(message)
        if found.path in is_folder or not is_folder.get(found.path.rpartition(b"/")[0]):
            raise ProtocolError("listed files that do not form a tree")
        is_folder[found.path] = isinstance(found, Entry) and found.kind is Kind.FOLDER
        size += len(found.path)
        if len(is_folder) > _MAX_ITEMS or size > _MAX_TOTAL_PATH_BYTES:
            raise ProtocolError("listed too many files")
        yield found


def ask(claimed: protocol.Ask) -> Ask:
    for kind in _GATES:
        if kind == claimed.kind:
            return Ask(claimed.id, kind, text(claimed.detail, 1000), tuple(claimed.patterns))
    raise ProtocolError("asked about an unknown gate")


def text(claimed: str, max_length: int) -> str:
    """Make the job's text safe to store and show: redact tokens, truncate and escape it."""
    plain = _TOKEN.sub("[token]", claimed)
    return visible(plain if len(plain) <= max_length else plain[: max_length - 1] + "…")
