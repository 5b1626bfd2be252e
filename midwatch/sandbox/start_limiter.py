"""Taking turns to start sandboxes. Many at once would each cost more, and all be ready last.

A host is given runs at this pace, so they seldom wait here: only when they arrive late and
together, as after an outage of Temporal.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from midwatch.model.runs.placement import LONGEST_START

_PER_CORE = 2  # Enough to keep it busy.
_LONGEST = LONGEST_START.total_seconds()


def at_once() -> int:
    return _PER_CORE * len(os.sched_getaffinity(0))


class StartLimiter:
    def __init__(self) -> None:
        self._free = threading.Semaphore(at_once())

    @contextmanager
    def one(self) -> Iterator[None]:
        over = threading.Event()

        def hand_on() -> None:
            over.wait(_LONGEST)
            self._free.release()

        self._free.acquire()
        threading.Thread(target=hand_on, daemon=True).start()
        try:
            yield
        finally:
            over.set()
