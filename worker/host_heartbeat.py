"""The host's one heartbeat, by which it offers its room to waiting runs."""

import os

from midwatch.model.errors import Unavailable
from midwatch.model.runs.placement import Host
from midwatch.records import hosts
from midwatch.sandbox import start_limiter
from midwatch.service.attempts.executor import LocalHost
from midwatch.service.runs import scheduler

_SHARE_FOR_SANDBOXES = 0.8  # Of the machine's memory. The services need the rest.


class Presence:
    def __init__(self, host: LocalHost) -> None:
        self._host = host
        self._images: list[str] = []
        self.draining = False

    def beat(self) -> None:
        host, site = self._host, self._host.site
        try:
            self._images, has_docker = host.sandboxes.images(), True
        except Unavailable:
            has_docker = False
        machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        memory = site.settings.host_memory or int(machine * _SHARE_FOR_SANDBOXES)
        closed = self.draining or not has_docker
        room, starts = site.settings.host_slots, start_limiter.at_once()
        with site.db.write("hosts") as tx:
            hosts.beat(tx, Host(host.id, memory, room, self._images, closed, site.now(), starts))
        scheduler.follow_up(site)
