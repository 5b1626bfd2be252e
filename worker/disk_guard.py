"""Keeps the disk reserve, by removing the largest sandbox when the disk reaches it.

On a full disk the database and Temporal cannot write, so this uses neither.
"""

import os
import threading
import time
from contextlib import suppress

import structlog

from midwatch.model.errors import SandboxLost
from midwatch.model.units import MiB
from midwatch.service import disk
from midwatch.service.attempts.executor import Executor
from midwatch.service.background import in_background, log_failure

_log = structlog.get_logger()

_INTERVAL_SECONDS = 0.1
_MIN_SIZE = 4 * MiB  # Removing a smaller sandbox would lose its work and gain nothing.
_FREEING_SECONDS = 5  # XFS and Btrfs free a deleted file's blocks in the background.
_REPORT_SECONDS = 0.6  # Without root, sizes come from the guests, which report twice a second.


class DiskGuard:
    def __init__(self, host: Executor) -> None:
        self._host = host
        self._freeing_until = 0.0
        self._room_after_removal = 0
        self._closed = threading.Event()
        if disk.shortage(host.ctx.settings, host.sandboxes.data_folder):
            # It filled up while no worker ran, and this one cannot start until there is room.
            for sandbox_id in host.sandboxes.ids():
                with suppress(SandboxLost):
                    host.sandboxes.attach(sandbox_id)
            self._check()
        in_background(self._watch)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_INTERVAL_SECONDS):
            try:
                self._check()
            except Exception as error:
                log_failure(error, job="disk reserve")
                self._closed.wait(1)

    def _check(self) -> None:
        host, folder = self._host, self._host.sandboxes.data_folder
        room = disk.room(host.ctx.settings, folder)
        if room > 0:
            self._freeing_until = 0
            return
        if disk.exhausted(folder):
            host.disk_ran_out.note()
        # Wait for the last removal to free its space, unless the disk is still filling up.
        if time.monotonic() < self._freeing_until and room > self._room_after_removal - _MIN_SIZE:
            return
        self._remove_largest()
        self._freeing_until = time.monotonic() + _FREEING_SECONDS
        self._room_after_removal = disk.room(host.ctx.settings, folder)

    def _remove_largest(self) -> None:
        host = self._host
        if os.geteuid():
            time.sleep(_REPORT_SECONDS)
        sizes = [(each.disk_used(fresh=True), each.id) for each in host.sandboxes.attached()]
        size, sandbox_id = max(sizes, default=(0, ""))
        if size >= _MIN_SIZE:
            host.disk_stops[sandbox_id] = size
            host.last_disk_stop.note()
            host.sandboxes.remove(sandbox_id)
            _log.warning("the disk reached its reserve", removed_sandbox=sandbox_id, size=size)
