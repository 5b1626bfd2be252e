"""Work that has no caller to report an error to, and therefore logs it."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import structlog
from structlog.contextvars import bound_contextvars

from midwatch.model.errors import MidwatchError, Unavailable
from midwatch.threads import in_thread

T = TypeVar("T")
Jobs = dict[str, tuple[float, Callable[[], object]]]  # By name: the pause in seconds, and the job.

_log = structlog.get_logger()


def in_background(work: Callable[[], T], run_id: str | None = None) -> Future[T]:
    """Run `work` in a thread. An error is logged even if nobody reads the future."""

    def run() -> T:
        with bound_contextvars(**({"run_id": run_id} if run_id else {})):
            try:
                return work()
            except Exception as error:
                log_failure(error)
                raise

    return in_thread(run)


@contextmanager
def repeating(jobs: Jobs) -> Iterator[None]:
    """Repeat each job in its own thread, so that one that waits for a service holds up no other."""
    over = threading.Event()
    for name, (seconds, job) in jobs.items():
        threading.Thread(target=_repeat, args=(name, seconds, job, over), daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _repeat(name: str, seconds: float, job: Callable[[], object], over: threading.Event) -> None:
    while not over.is_set():
        with logged(job=name):
            job()
        over.wait(seconds)


@contextmanager
def logged(**about: str) -> Iterator[None]:
    """Log any failure of the block, and go on."""
    try:
        yield
    except Exception as error:
        log_failure(error, **about)


@contextmanager
def isolated(**about: str) -> Iterator[None]:
    """Log the failure of one item of a periodic job, so that the job goes on to the next.

    An outage ends the pass instead, because it would fail every item.
    """
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        log_failure(error, **about)


def log_failure(error: Exception, **about: str) -> None:
    if isinstance(error, MidwatchError):
        _log.warning("background work failed", error=str(error), **about)
    else:
        _log.error("background work failed", exc_info=error, **about)
