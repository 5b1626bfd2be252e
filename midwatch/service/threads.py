"""A thread for work that may last for hours."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

from structlog.contextvars import bound_contextvars

T = TypeVar("T")


def in_thread(work: Callable[[], T], run_id: str | None = None) -> Future[T]:
    """Unlike an executor's, this thread waits in no queue and does not hold up the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def main() -> None:
        with bound_contextvars(**({"run_id": run_id} if run_id else {})):
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(main,), daemon=True).start()
    return future
