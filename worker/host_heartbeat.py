"""The host heartbeat, which tells the scheduler that the host is alive and what it can run."""

import os

from midwatch.model.errors import Unavailable
from midwatch.model.runs.placement import HostCapacity
from midwatch.records import hosts
from midwatch.sandbox import start_limiter
from midwatch.service.attempts.executor import Executor

_SHARE_FOR_SANDBOXES = 0.8  # Of the machine's memory. The services need the rest.


class HostHeartbeat:
    def __init__(self, host: Executor) -> None:
        self._host = host
        self._images: list[str] = []
        self.draining = False

    def beat(self) -> None:
        host, ctx = self._host, self._host.ctx
        try:
            self._images, has_docker = host.sandboxes.images(), True
        except Unavailable:
            has_docker = False
        machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        memory = ctx.settings.host_memory or int(machine * _SHARE_FOR_SANDBOXES)
        closed = self.draining or not has_docker
        slots, starts = ctx.settings.host_slots, start_limiter.max_concurrent_starts()
        with ctx.db.write("hosts") as tx:
            hosts.beat(
                tx, HostCapacity(host.id, memory, slots, self._images, closed, ctx.now(), starts)
            )
