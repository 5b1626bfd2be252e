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
from midwatch.sandbox import machine
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.registry import Sandboxes
from midwatch.sandbox.types import SandboxSpec
from midwatch.settings import Settings
from midwatch.telemetry import metrics

log = structlog.get_logger()

LINGER = 120.0  # Seconds for which a spec stays warm after it was last taken or expected.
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
        self._max_idle = _IDLE_PER_CORE * len(os.sched_getaffinity(0))
        memory = settings.host_memory or machine.total_memory()
        self._max_memory = int(memory * _MEMORY_SHARE)
        self._changed = threading.Condition()
        self._demand: dict[SandboxSpec, _Demand] = {}
        self._idle: list[tuple[SandboxSpec, Sandbox]] = []
        self._starting: SandboxSpec | None = None
        self._awaited = False
        self._paused_until = 0.0
        self._closed = False
        self._thread = threading.Thread(target=self._maintain, name="pool", daemon=True)
        self._thread.start()
        metrics.POOL_IDLE.set_function(lambda: len(self._idle))

    def take(self, spec: SandboxSpec) -> Sandbox:
        """A warm sandbox if there is one, or else a new one. It never comes back to the pool."""
        while sandbox := self._pop(spec):
            # It may have died while it waited, or the operator may have rebuilt its image.
            image_id = spec.layer or self._sandboxes.image_id(spec.image)
            if sandbox.alive() and sandbox.image_id == image_id:
                metrics.POOL_TAKES.labels("warm").inc()
                break
            self._sandboxes.remove(sandbox.id)
        else:
            metrics.POOL_TAKES.labels("cold").inc()
            sandbox = self._sandboxes.create(spec)
        with self._changed:
            self._demand[spec] = _Demand(self._size, time.monotonic())
            pause = _AFTER_ONE_TAKEN if spec in dict(self._idle) else _AFTER_LAST_TAKEN
            self._paused_until = time.monotonic() + pause
            self._changed.notify_all()
        return sandbox

    def expect(self, specs: Iterable[SandboxSpec]) -> None:
        """Runs of these specs are due soon."""
        with self._changed:
            for spec, count in Counter(specs).items():
                self._demand[spec] = _Demand(min(count, self._size), time.monotonic())
                self._changed.notify_all()

    def idle_ids(self) -> list[str]:
        with self._changed:
            return [sandbox.id for _, sandbox in self._idle]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _pop(self, spec: SandboxSpec) -> Sandbox | None:
        with self._changed:
            if self._starting == spec and not self._awaited and spec not in dict(self._idle):
                # The one that is starting will be ready sooner than another would.
                self._awaited = True
                self._changed.wait_for(lambda: self._starting is None or spec in dict(self._idle))
                self._awaited = False
            for place, (idle_spec, _) in enumerate(self._idle):
                if idle_spec == spec:
                    return self._idle.pop(place)[1]
            return None

    def _wanted(self) -> Counter[SandboxSpec]:
        """One of each spec before a second of any, the latest first, as far as the caps go."""
        stale = time.monotonic() - self._linger
        self._demand = {spec: d for spec, d in self._demand.items() if d.since > stale}
        latest = sorted(self._demand.items(), key=lambda item: -item[1].since)
        rounds = zip_longest(*([spec] * demand.count for spec, demand in latest))
        wanted, free_memory = Counter[SandboxSpec](), self._max_memory
        for spec in filter(None, chain.from_iterable(rounds)):
            if not self._closed and wanted.total() < self._max_idle and spec.memory <= free_memory:
                wanted[spec] += 1
                free_memory -= spec.memory
        return wanted

    def _next(self) -> SandboxSpec | Sandbox | None:
        """Wait for a spec to start, a sandbox to remove, or the end."""
        with self._changed:
            while True:
                missing = self._wanted()
                for place, (spec, _) in enumerate(self._idle):
                    missing[spec] -= 1
                    if missing[spec] < 0:
                        return self._idle.pop(place)[1]
                if self._closed:
                    return None
                pause = self._paused_until - time.monotonic()
                if +missing and pause <= 0 and not self._awaited:
                    self._starting = next(missing.elements())
                    return self._starting
                self._changed.wait(max(pause, 0.05) if +missing else 1 if self._demand else None)

    def _maintain(self) -> None:
        while item := self._next():
            started = []
            try:
                if isinstance(item, SandboxSpec):
                    started.append((item, self._sandboxes.create(item)))
                else:
                    self._sandboxes.remove(item.id)
            except (MidwatchError, OSError) as error:
                log.warning("pool_failed", error=str(error))
                self._paused_until = time.monotonic() + _AFTER_FAILURE
            with self._changed:
                self._idle += started
                self._starting = None
                self._changed.notify_all()
