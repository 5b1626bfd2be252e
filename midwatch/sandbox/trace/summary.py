"""Summarizes one sandbox's trace as a bounded number of audit log entries."""

import errno
import os
import posixpath
import socket
import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from midwatch.sandbox import claims
from midwatch.sandbox.trace import points
from midwatch.sandbox.trace.arguments import redact
from midwatch.sandbox.trace.reads import ReadTracker
from midwatch.sandbox_image import layout

TraceEntry = tuple[str, dict[str, Any]]  # An audit entry's kind and detail.

# Each topic has its own limit, so installing a package does not crowd out workspace writes.
LIMITS = {"programs": 300, "connections": 100, "workspace": 300, "elsewhere": 50, "removals": 50}
MAX_CALLS = 20_000
_CALLS_PER_ENTRY = 500
_MAX_PROCESSES = 4096
_AGENT_PID = 1
_HEADER = struct.Struct("<HHI")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OWN_SERVICES = {"127.0.0.1:53", "127.0.0.1:1"}  # The agent's resolver and command gate.
_WORKSPACE = f"{layout.WORKSPACE}/".encode()
_READERS = points.readers()


class TraceSummary:
    """Lists each distinct event once, up to its topic's limit, and counts every event."""

    def __init__(self, name_call: Callable[[int], str] | None = None) -> None:
        self._name_call = name_call  # Given when every call is traced.
        self.container = ""
        self.entries: list[TraceEntry] = []
        self._listed: dict[str, set[object]] = {topic: set() for topic in LIMITS}
        self._programs: dict[int, str] = {}
        self._totals = Counter[str]()
        self._calls = Counter[str]()
        self._lines: list[str] = []
        self._calls_left = MAX_CALLS
        self._dropped = 0
        self._undecoded = False
        self.reads = ReadTracker()

    def add_packet(self, packet: bytes) -> None:
        try:
            size, kind, dropped = _HEADER.unpack_from(packet)
            event = _READERS[kind].FromString(packet[size:])
        except (struct.error, KeyError, DecodeError):
            self._totals["dropped"] += 1
            self._undecoded = True
            return
        if dropped > self._dropped:
            self._totals["dropped"] += dropped - self._dropped
            self._dropped = dropped
        if kind == points.START:
            self.container = self.container or event.context.container.decode(errors="replace")
        elif event.context.pid == _AGENT_PID:
            pass
        elif kind == points.OPEN:
            self._opened(event)
        elif kind == points.EXEC:
            self._started(event)
        elif kind == points.CONNECT:
            self._connected(event)
        elif event.HasField("exit"):
            self._called(event)

    @property
    def is_complete(self) -> bool:
        return not (self._dropped or self._undecoded or self.reads.is_full)

    def add_totals(self) -> None:
        """Add an entry with the totals since the previous call."""
        self._flush_calls()
        totals, self._totals = self._totals, Counter()
        # gVisor sends no event for a program whose arguments or environment are not UTF-8.
        unnamed = max(0, totals["executed"] - totals["programs"])
        detail: dict[str, Any] = {
            "programs": totals["programs"] + unnamed,
            "connections": totals["connections"],
            "writes": totals["workspace"] + totals["elsewhere"],
            "removals": totals["removals"],
            "unlisted": totals["unlisted"] + unnamed,
            "dropped": totals["dropped"],
        }
        if self._name_call:
            detail["calls"], self._calls = dict(self._calls.most_common(512)), Counter()
        self.entries.append(("syscall.totals", detail))

    def _started(self, event: Any) -> None:
        program = _text(event.program, 200)
        if len(self._programs) >= _MAX_PROCESSES:
            del self._programs[next(iter(self._programs))]
        self._programs[event.context.pid] = posixpath.basename(program)
        command = claims.text(redact(_text(arg, 200) for arg in event.argv[:40]), 500)
        if posixpath.dirname(program) != layout.GATES:
            self._list("programs", "exec", event, {"program": program, "command": command})
        else:
            self._totals["executed"] -= 1  # A gate's shim. The real program's exec follows.

    def _opened(self, event: Any) -> None:
        path = posixpath.join(event.folder or event.context.cwd, event.path)
        writes = event.flags & _WRITING
        if not (writes or _WORKSPACE in path):
            return
        path = posixpath.normpath(b"/" + path.lstrip(b"/"))
        topic = "workspace" if path.startswith(_WORKSPACE) else "elsewhere"
        if topic == "workspace" and not event.exit.errno:
            program = self._programs.get(event.context.pid, "")
            self.reads.opened(path.removeprefix(_WORKSPACE), event.flags, program)
        is_device = path.startswith((b"/dev/", b"/proc/")) and not path.startswith(b"/dev/shm/")
        if is_device or not writes:
            return
        self._list(topic, "write", event, {"path": _text(path, 300), **_error(event)})

    def _connected(self, event: Any) -> None:
        address = _address(event.address)
        # Every user or host name lookup tries nscd's socket, which does not exist.
        if address and address not in _OWN_SERVICES and event.exit.errno != errno.ENOENT:
            self._list("connections", "connect", event, {"address": address, **_error(event)})

    def _called(self, event: Any) -> None:
        if event.number in points.EXECS and not event.exit.errno:
            self._totals["executed"] += 1
        elif event.number in points.REMOVALS and not event.exit.errno:
            self._list("removals", "remove", event, {}, event.context.pid)
        if self._name_call:
            name = self._name_call(event.number)
            self._calls[name] += 1
            if self._calls_left:
                self._calls_left -= 1
                result = errno.errorcode.get(event.exit.errno, event.exit.result)
                self._lines.append(f"{event.context.pid} {name} = {result}")
                if len(self._lines) == _CALLS_PER_ENTRY:
                    self._flush_calls()
            else:
                self._totals["unlisted"] += 1

    def _flush_calls(self) -> None:
        if self._lines:
            self.entries.append(("syscall.calls", {"calls": self._lines}))
            self._lines = []

    def _list(
        self, topic: str, kind: str, event: Any, detail: dict[str, str], key: object = None
    ) -> None:
        self._totals[topic] += 1
        listed, key = self._listed[topic], key or tuple(detail.values())
        if key in listed:
            return
        if len(listed) >= LIMITS[topic]:
            self._totals["unlisted"] += 1
            return
        listed.add(key)
        pid = event.context.pid
        by = {"program": self._programs[pid]} if pid in self._programs else {}
        self.entries.append((f"syscall.{kind}", {"pid": pid, **by, **detail}))


def _text(data: bytes, max_length: int) -> str:
    return claims.text(data[: 8 * max_length].decode(errors="replace"), max_length)


def _error(event: Any) -> dict[str, str]:
    number = event.exit.errno
    if number in (0, errno.EINPROGRESS):
        return {}
    return {"error": errno.errorcode.get(number, str(number))}


def _address(raw: bytes) -> str:
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET and len(raw) >= 8:
        return f"{socket.inet_ntoa(raw[4:8])}:{port}"
    if family == socket.AF_INET6 and len(raw) >= 24:
        return f"[{socket.inet_ntop(socket.AF_INET6, raw[8:24])}]:{port}"
    if family == socket.AF_UNIX:
        return _text(raw[2:].strip(b"\0").partition(b"\0")[0], 108)
    return ""
