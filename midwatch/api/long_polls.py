"""Holds requests until their run ends or prints. One query at a time serves all that wait."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool

from midwatch.model.access import Caller
from midwatch.model.errors import MidwatchError, RateLimited
from midwatch.service.context import Context
from midwatch.service.runs import requests

MAX_WAITING = 200  # Requests of one tenant, in one API process.

_MIN_INTERVAL, _MAX_INTERVAL = 0.03, 0.5


@dataclass(eq=False)
class _Waiter:
    run_id: str
    log_size: float  # It also wakes when the log is longer than this.
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class LongPolls:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._waiters: set[_Waiter] = set()
        self._per_tenant = Counter[str]()
        self._arrived = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    async def wait(
        self, caller: Caller, run_id: str, seconds: float, log_size: float = float("inf")
    ) -> None:
        """Return when the run is over, its log has passed that size, or the time is up."""
        tenant, waiter = caller.tenant or caller.actor, _Waiter(run_id, log_size)
        if self._per_tenant[tenant] >= MAX_WAITING:
            raise RateLimited(
                f"{MAX_WAITING} of your requests are already waiting; "
                "try again in a second, or leave out `wait`."
            )
        self._per_tenant[tenant] += 1
        self._waiters.add(waiter)
        self._arrived.set()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            await _until(waiter.woken, seconds)
        finally:
            self._per_tenant[tenant] -= 1
            self._waiters.remove(waiter)

    async def _watch(self) -> None:
        """Polls less and less often, until another request arrives."""
        arrival = time.monotonic()
        while self._waiters:
            if self._arrived.is_set():
                self._arrived.clear()
                arrival = time.monotonic()
            await asyncio.sleep(_MIN_INTERVAL)
            waiters = list(self._waiters)
            sizes = {}
            with suppress(MidwatchError):  # Then all wake, and each request reports the error.
                run_ids = {waiter.run_id for waiter in waiters}
                sizes = await run_in_threadpool(requests.log_sizes_of_open, self._ctx, run_ids)
            for waiter in waiters:
                if waiter.run_id not in sizes or sizes[waiter.run_id] > waiter.log_size:
                    waiter.woken.set()
            await _until(self._arrived, min((time.monotonic() - arrival) / 20, _MAX_INTERVAL))


async def _until(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)


async def _long_polls(request: Request) -> LongPolls:
    long_polls: LongPolls = request.app.state.long_polls
    return long_polls


LongPollsDep = Annotated[LongPolls, Depends(_long_polls)]
