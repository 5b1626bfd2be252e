"""Taking turns to start sandboxes. Many at once would each cost more, and all be ready last."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PER_CORE = 2  # Enough to keep it busy.
_LONGEST = 5.0  # Seconds. A slower start is stuck or throttled, and must not hold up the others.


class Turns:
    def __init__(self) -> None:
        self._free = threading.Semaphore(_PER_CORE * len(os.sched_getaffinity(0)))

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
