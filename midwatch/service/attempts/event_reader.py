"""Reads a job's events in a thread of its own, so that its end is seen when it happens.

The job's supervisor can wait seconds for the database or for S3, and that time must not be billed.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from datetime import datetime

from midwatch.sandbox.types import Event, Exited, Output, Tick
from midwatch.sandbox_image.protocol import WINDOW
from midwatch.threads import in_thread

# The protocol lets a guest send WINDOW bytes ahead. Beyond this, reading waits for the supervisor.
_MAX_BUFFERED = 2 * WINDOW
_EVENT_OVERHEAD = 256


class EventReader:
    def __init__(self, now: Callable[[], datetime]) -> None:
        self.exited_at: datetime | None = None
        self._now = now
        self._changed = threading.Condition()
        self._buffer: deque[Event] = deque()
        self._size = 0
        self._over = False

    def read_ahead(self, events: Iterator[Event]) -> Iterator[Event]:
        """The same events and errors. Close this iterator to stop the thread."""
        reading = in_thread(lambda: self._fill(events))
        reading.add_done_callback(lambda _: self._stop())
        try:
            while event := self._take():
                yield event
            reading.result()
        finally:
            self._stop()

    def _fill(self, events: Iterator[Event]) -> None:
        for event in events:
            if isinstance(event, Exited):
                self.exited_at = self._now()
            with self._changed:
                self._changed.wait_for(lambda: self._over or self._size < _MAX_BUFFERED)
                if self._over:
                    return
                if not (isinstance(event, Tick) and self._buffer):
                    self._buffer.append(event)
                    self._size += _size_of(event)
                    self._changed.notify_all()

    def _take(self) -> Event | None:
        with self._changed:
            self._changed.wait_for(lambda: self._over or self._buffer)
            if not self._buffer:
                return None
            self._size -= _size_of(self._buffer[0])
            self._changed.notify_all()
            return self._buffer.popleft()

    def _stop(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()


def _size_of(event: Event) -> int:
    return _EVENT_OVERHEAD + (len(event.data) if isinstance(event, Output) else 0)
