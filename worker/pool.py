"""The warm pool: sandboxes that were started ahead of need, and have never been used."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest

import structlog

from midwatch.model.errors import MidwatchError
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.registry import Sandboxes
from midwatch.sandbox.types import SandboxSpec
from midwatch.settings import Settings
from midwatch.telemetry import metrics

log = structlog.get_logger()

LINGER = 120.0  # Seconds for which a shape stays warm after it was last taken or expected.
_IDLE_PER_CORE = 2  # An idle sandbox takes some hundredths of a core.
_MEMORY_SHARE = 0.5  # Their limits add up to at most this much of the host's memory.
_AFTER_FAILURE = 10.0
# A new sandbox takes a core for most of a second, which the job that just took one needs first.
_AFTER_LAST_TAKEN = 0.25
_AFTER_ONE_TAKEN = 1.0


@dataclass(frozen=True)
class _Demand:
    count: int
    since: float


class Pool:
    def __init__(self, sandboxes: Sandboxes, settings: Settings, linger: float = LINGER) -> None:
        self._sandboxes = sandboxes
        self._size = settings.pool_size
        self._linger = linger
        self._most = _IDLE_PER_CORE * len(os.sched_getaffinity(0))
        memory = settings.host_memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self._most_memory = int(memory * _MEMORY_SHARE)
        self._changed = threading.Condition()
        self._demand: dict[SandboxSpec, _Demand] = {}
        self._idle: list[tuple[SandboxSpec, Sandbox]] = []
        self._starting: SandboxSpec | None = None
        self._awaited = False
        self._rest_until = 0.0
        self._closed = False
        self._thread = threading.Thread(target=self._tend, name="pool", daemon=True)
        self._thread.start()
        metrics.POOL_IDLE.set_function(lambda: len(self._idle))

    def take(self, shape: SandboxSpec) -> Sandbox:
        """A warm sandbox if there is one, or else a new one. It never comes back to the pool."""
        while sandbox := self._pop(shape):
            # It may have died while it waited, or the operator may have built its image anew.
            if sandbox.alive() and sandbox.image_id == self._sandboxes.image_id(shape.image):
                metrics.POOL_TAKES.labels("warm").inc()
                break
            self._sandboxes.remove(sandbox.id)
        else:
            metrics.POOL_TAKES.labels("cold").inc()
            sandbox = self._sandboxes.create(shape)
        with self._changed:
            self._demand[shape] = _Demand(self._size, time.monotonic())
            rest = _AFTER_ONE_TAKEN if shape in dict(self._idle) else _AFTER_LAST_TAKEN
            self._rest_until = time.monotonic() + rest
            self._changed.notify_all()
        return sandbox

    def expect(self, shapes: Iterable[SandboxSpec]) -> None:
        """Runs of these shapes are due soon."""
        with self._changed:
            for shape, count in Counter(shapes).items():
                self._demand[shape] = _Demand(min(count, self._size), time.monotonic())
                self._changed.notify_all()

    def idle_ids(self) -> list[str]:
        with self._changed:
            return [sandbox.id for _, sandbox in self._idle]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _pop(self, shape: SandboxSpec) -> Sandbox | None:
        with self._changed:
            if self._starting == shape and not self._awaited and shape not in dict(self._idle):
                # The one on its way will be ready sooner than another would.
                self._awaited = True
                self._changed.wait_for(lambda: self._starting is None or shape in dict(self._idle))
                self._awaited = False
            for place, (idle_shape, _) in enumerate(self._idle):
                if idle_shape == shape:
                    return self._idle.pop(place)[1]
            return None

    def _wanted(self) -> Counter[SandboxSpec]:
        """One of each shape before a second of any, the latest first, as far as the caps go."""
        stale = time.monotonic() - self._linger
        self._demand = {shape: d for shape, d in self._demand.items() if d.since > stale}
        latest = sorted(self._demand.items(), key=lambda item: -item[1].since)
        rounds = zip_longest(*([shape] * demand.count for shape, demand in latest))
        wanted, room = Counter[SandboxSpec](), self._most_memory
        for shape in filter(None, chain.from_iterable(rounds)):
            if not self._closed and wanted.total() < self._most and shape.memory <= room:
                wanted[shape] += 1
                room -= shape.memory
        return wanted

    def _next(self) -> SandboxSpec | Sandbox | None:
        """Wait for a shape to start, a sandbox to remove, or the end."""
        with self._changed:
            while True:
                missing = self._wanted()
                for place, (shape, _) in enumerate(self._idle):
                    missing[shape] -= 1
                    if missing[shape] < 0:
                        return self._idle.pop(place)[1]
                if self._closed:
                    return None
                rest = self._rest_until - time.monotonic()
                if +missing and rest <= 0 and not self._awaited:
                    self._starting = next(missing.elements())
                    return self._starting
                self._changed.wait(max(rest, 0.05) if +missing else 1 if self._demand else None)

    def _tend(self) -> None:
        while chore := self._next():
            started = []
            try:
                if isinstance(chore, SandboxSpec):
                    started.append((chore, self._sandboxes.create(chore)))
                else:
                    self._sandboxes.remove(chore.id)
            except (MidwatchError, OSError) as error:
                log.warning("pool_failed", error=str(error))
                self._rest_until = time.monotonic() + _AFTER_FAILURE
            with self._changed:
                self._idle += started
                self._starting = None
                self._changed.notify_all()
