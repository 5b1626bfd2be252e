"""Progress messages for the terminal, and polling for a condition."""

import sys
import time
from collections.abc import Callable

_POLL_SECONDS = 0.05
_USUAL_SECONDS = 0.25
_MAX_SLOWNESS = 10


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Whether `condition` came true in time. A slow or busy machine gets more than `seconds`."""
    return _poll(condition, seconds) or _poll(condition, seconds * (_slowness() - 1))


def _poll(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _slowness() -> float:
    """How many times longer than on an ordinary idle machine a fixed piece of work takes now."""
    began = time.monotonic()
    sum(range(10_000_000))
    return min(max((time.monotonic() - began) / _USUAL_SECONDS, 1), _MAX_SLOWNESS)
