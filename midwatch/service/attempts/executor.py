"""Runs the steps of attempts on this worker's host, with its sandboxes and its gateway."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from midwatch.model.runs.run import Attempt
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.registry import Sandboxes
from midwatch.sandbox.types import SandboxSpec
from midwatch.service.attempts.gateway_host import HostGateway
from midwatch.service.background import in_background
from midwatch.service.context import Context

T = TypeVar("T")


class Occurrence:
    """When something last happened."""

    _at = -math.inf

    def note(self) -> None:
        self._at = time.monotonic()

    def within(self, seconds: float) -> bool:
        return time.monotonic() - self._at < seconds


@dataclass(eq=False)
class Executor:
    ctx: Context
    id: str
    sandboxes: Sandboxes
    take_sandbox: Callable[[SandboxSpec], Sandbox]  # Gives a sandbox that nothing has used.
    gateway: HostGateway
    progress: dict[Attempt, str] = field(default_factory=dict)  # The last output of each live job.
    # The size of each sandbox that was removed to keep the disk reserve, by its id.
    disk_stops: dict[str, int] = field(default_factory=dict)
    last_disk_stop: Occurrence = field(default_factory=Occurrence)
    disk_ran_out: Occurrence = field(default_factory=Occurrence)
    _running: dict[tuple[object, Attempt], Future[Any]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def once(self, step: Callable[["Executor", Attempt], T], attempt: Attempt) -> Future[T]:
        """Start a step, or join it: Temporal may retry an activity while its thread still runs."""

        def run_step() -> T:
            try:
                return step(self, attempt)
            finally:
                with self._lock:
                    del self._running[step, attempt]

        with self._lock:
            if (step, attempt) not in self._running:
                self._running[step, attempt] = in_background(run_step, attempt.run_id)
            return self._running[step, attempt]

    def in_progress(self, attempt: Attempt) -> list[Future[Any]]:
        with self._lock:
            return [future for (_, of), future in self._running.items() if of == attempt]
