"""Finds a part that hangs, and tells it from one that is only slow."""

import math
import os
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import structlog

from midwatch.model.errors import Unavailable
from midwatch.sandbox.engine import connect
from midwatch.settings import Settings
from midwatch.stack import keeper
from midwatch.stack.dockerd import Dockerd

_PROBES = 4  # How many probes in a row have to go unanswered. Together they take the timeout.
_BUSY_PATIENCE = 5  # A part that still uses the processor gets this many times as long.
_IDLE_SHARE = 0.01  # Of one core.

_log = structlog.get_logger()


class Watched(Protocol):
    @property
    def pid(self) -> int | None: ...

    def responds(self, seconds: float) -> bool: ...

    def kill(self) -> None: ...


@dataclass(frozen=True)
class WatchedDockerd:
    dockerd: Dockerd
    settings: Settings

    @property
    def pid(self) -> int | None:
        return self.dockerd.pid

    def responds(self, seconds: float) -> bool:
        """Connecting asks for the version, for which dockerd has to ask its containerd too."""
        with suppress(Unavailable), closing(connect(self.settings, math.ceil(seconds))):
            return True
        return False

    def kill(self) -> None:
        """Only its own supervisor, which is root, can do that."""
        (self.dockerd.folder / keeper.KILL_REQUEST).touch()


class Silence:
    """The probes of one process that have gone unanswered, with its CPU time before each.

    This counts probes and not time, so that waking a suspended machine restarts nothing.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._cpu_seconds: list[float] = []

    def is_hang(self, cpu_before: float, cpu_after: float) -> bool:
        """Count one more unanswered probe."""
        self._cpu_seconds.append(cpu_before)
        if len(self._cpu_seconds) < _PROBES:
            return False
        idle = cpu_after - self._cpu_seconds[-_PROBES] < _IDLE_SHARE * self._timeout
        return idle or len(self._cpu_seconds) >= _PROBES * _BUSY_PATIENCE


def watch(name: str, part: Watched, timeout: timedelta, over: threading.Event) -> None:
    """Kill the part whenever it hangs, until `over`. It is then restarted as after a crash."""
    seconds = timeout.total_seconds()
    silence, watched_pid = Silence(seconds), None
    while not over.is_set():
        next_probe = time.monotonic() + seconds / _PROBES
        with suppress(OSError):  # The process has just ended.
            if pid := part.pid:
                before = _cpu_seconds(pid)
                if part.responds(seconds / _PROBES) or pid != watched_pid:
                    silence, watched_pid = Silence(seconds), pid
                elif silence.is_hang(before, _cpu_seconds(pid)) and not over.is_set():
                    watched_pid = None
                    part.kill()
                    _log.warning("killed, as it hangs", part=name)
        over.wait(next_probe - time.monotonic())


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
