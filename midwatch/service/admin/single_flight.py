"""Calls that may hang, made so that callers wait only briefly and threads do not pile up."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from midwatch.threads import in_thread

T = TypeVar("T")

# A call on a connection whose peer has vanished can hang long after a new one would succeed.
_RETRY_SECONDS = 60
_MAX_THREADS = 3


@dataclass(frozen=True)
class Call(Generic[T]):
    future: Future[T]
    began: float

    def result(self, seconds: float) -> T:
        """Raises TimeoutError once the call is that old, however late this caller joined it."""
        return self.future.result(max(0, self.began + seconds - time.monotonic()))


class SingleFlight(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: list[Call[T]] = []

    def join(self, work: Callable[[], T]) -> Call[T]:
        """The call that is under way, or else a new one."""
        with self._lock:
            now = time.monotonic()
            if self._calls and not (last := self._calls[-1]).future.done():
                hung = sum(not call.future.done() for call in self._calls)
                if now - last.began < _RETRY_SECONDS or hung >= _MAX_THREADS:
                    return last
            self._calls = [call for call in self._calls if not call.future.done()]
            self._calls.append(Call(in_thread(work), now))
            return self._calls[-1]
