"""Runs a blocking use case as an activity: in a thread, with heartbeats, errors translated."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from midwatch.model.errors import MidwatchError, Unavailable
from midwatch.service.background import in_background
from midwatch.service.runs.ownership import Workflow

T = TypeVar("T")


_HEARTBEAT_SECONDS = 2


def this_workflow() -> Workflow:
    info = activity.info()
    return Workflow(info.workflow_id or "", info.workflow_run_id or "")


async def blocking(work: Callable[[], T], run_id: str | None = None) -> T:
    return await joined(in_background(work, run_id))


async def joined(running: Future[T], progress: Callable[[], str] | None = None) -> T:
    """Wait for a thread. If this try of the activity times out, the thread goes on for the next."""
    waiting = asyncio.wrap_future(running)
    # Mark any error as retrieved: `in_background` has logged it.
    waiting.add_done_callback(lambda done: done.exception())
    while not (await asyncio.wait([waiting], timeout=_HEARTBEAT_SECONDS))[0]:
        activity.heartbeat(*([progress()] if progress else []))
    try:
        return running.result()
    except MidwatchError as error:
        transient = isinstance(error, Unavailable)
        raise ApplicationError(str(error), type=error.code, non_retryable=not transient) from None
    except Exception as error:
        # Histories are stored in the clear, and an unexpected error may quote a secret.
        raise ApplicationError(
            f"{type(error).__name__}; the worker's log has the details."
        ) from None
