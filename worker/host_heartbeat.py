"""The host heartbeat, which tells the scheduler that the host is alive and what it can run."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from midwatch.model.errors import MidwatchError
from midwatch.model.runs.placement import HostCapacity
from midwatch.model.units import MiB
from midwatch.records import hosts
from midwatch.sandbox import image, machine, start_limiter
from midwatch.sandbox.types import SandboxSpec
from midwatch.service import disk
from midwatch.service.attempts.executor import Executor
from midwatch.threads import in_thread

_SHARE_FOR_SANDBOXES = 0.8  # Of the machine's memory. The services need the rest.
_WAIT_SECONDS = 2  # How long a probe may delay the heartbeat.
_TRIAL = SandboxSpec(image.DEFAULT, 256 * MiB, None)
_WARNING_SECONDS = 600  # Long enough for the health checks to see it and send their alert.
_DISK_STOP = (
    "Its disk reached `disk_reserve`, so it stopped the job with the most files; make room, or "
    "lower the tiers' `disk`."
)


class HostHeartbeat:
    def __init__(self, host: Executor) -> None:
        self._host = host
        self._images: list[str] = []
        self._dockerd = _Probe(self._list_images, "dockerd has not answered", seconds=6)
        self._starts = _Probe(self._try_a_start, "A trial sandbox has not started", seconds=30)
        self._first = True
        self.draining = False

    def beat(self) -> None:
        host, ctx = self._host, self._host.ctx
        memory = ctx.settings.host_memory or int(machine.total_memory() * _SHARE_FOR_SANDBOXES)
        slots, starts = ctx.settings.host_slots, start_limiter.max_concurrent_starts()
        fault, room = self._fault(), disk.room(ctx.settings, host.sandboxes.data_folder)
        room += sum(sandbox.last_disk_used for sandbox in host.sandboxes.attached())
        with ctx.db.write("hosts") as tx:
            capacity = HostCapacity(
                host.id,
                memory,
                slots,
                self._images,
                self.draining,
                ctx.now(),
                starts,
                fault=fault,
                disk=room,
                warning=_DISK_STOP if host.last_disk_stop.within(_WARNING_SECONDS) else None,
            )
            hosts.put_heartbeat(tx, capacity)

    def _fault(self) -> str | None:
        settings, sandboxes = self._host.ctx.settings, self._host.sandboxes
        # A host that reported no images would get its runs refused, so the first beat waits.
        dockerd = self._dockerd.fault(None if self._first else _WAIT_SECONDS)
        self._first = False
        return (
            disk.shortage(settings)
            or disk.shortage(settings, sandboxes.data_folder)
            or dockerd
            or self._starts.fault(0.1)
        )

    def _list_images(self) -> None:
        self._images = self._host.sandboxes.images()

    def _try_a_start(self) -> None:
        """A task's own image or memory can fail a start. The host is at fault if this fails too."""
        sandboxes = self._host.sandboxes
        if sandboxes.last_start_failed:
            sandboxes.remove(sandboxes.create(_TRIAL).id)


class _Probe:
    """Runs a check in a thread, one at a time, so that a check that hangs delays nobody."""

    def __init__(self, check: Callable[[], None], late: str, seconds: int) -> None:
        self._check, self._seconds = check, seconds
        self._late = f"{late} within {seconds}s; run `midwatch doctor`, and restart dockerd."
        self._running: Future[None] | None = None
        self._began = 0.0
        self._fault: str | None = None

    def fault(self, wait_seconds: float | None) -> str | None:
        """Start a check unless one runs, and return the latest result."""
        if self._running is None or self._running.done():
            self._began, self._running = time.monotonic(), in_thread(self._run)
            wait([self._running], wait_seconds)
        elif time.monotonic() - self._began > self._seconds:
            self._fault = self._late
        return self._fault

    def _run(self) -> None:
        try:
            self._check()
        except (MidwatchError, OSError) as error:
            self._fault = str(error)
        else:
            self._fault = None
