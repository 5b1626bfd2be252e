"""Limits concurrent sandbox starts. Without a limit, each costs more and all finish late.

The scheduler assigns runs to a host at the same rate, so they seldom wait here: only when many
arrive late and together, as after a Temporal outage.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from midwatch.model.runs.placement import MAX_START

_PER_CORE = 2  # Enough to keep a core busy.
_SLOT_TIMEOUT = MAX_START.total_seconds()


def max_concurrent_starts() -> int:
    return _PER_CORE * len(os.sched_getaffinity(0))


class StartLimiter:
    def __init__(self) -> None:
        self._free = threading.Semaphore(max_concurrent_starts())

    @contextmanager
    def slot(self) -> Iterator[None]:
        done = threading.Event()

        def release() -> None:
            done.wait(_SLOT_TIMEOUT)
            self._free.release()

        self._free.acquire()
        threading.Thread(target=release, daemon=True).start()
        try:
            yield
        finally:
            done.set()
