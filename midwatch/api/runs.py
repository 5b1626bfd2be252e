"""Routes for runs and their logs."""

import time
from collections.abc import Callable
from typing import Annotated, TypeVar

import anyio
from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit
from midwatch.model.fields import Instant, Text
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.runs.run import OPEN, LogPage, Record, Status
from midwatch.service import logs
from midwatch.service.runs import requests

T = TypeVar("T")

router = APIRouter(prefix=TENANT, tags=["runs"])

Wait = Annotated[float, Query(ge=0, le=30, description="Seconds to wait for something new.")]
Offset = Annotated[int, Query(ge=-(2**62), le=2**62, description="From the end, if negative.")]


class RunRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: str
    params: dict[str, str] = {}
    id: Text | None = Field(
        None,
        min_length=1,
        max_length=200,
        description="An idempotency key: it starts at most one run.",
    )
    at: Instant | None = None


@router.post("/runs")
def start_run(ctx: ContextDep, caller: CallerDep, tenant: str, body: RunRequest) -> Record:
    """Queue a run. If it is then refused, its record says why."""
    return requests.start(ctx, caller, tenant, body.task, body.params, key=body.id, at=body.at)


@router.get("/runs")
def list_runs(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    task: str | None = None,
    status: Status | None = None,
    since: Instant | None = None,
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[Record]:
    """Records, newest first."""
    return requests.listing(
        ctx, caller, tenant, task=task, status=status, since=since, after=after, limit=limit
    )


@router.get("/runs/{run}")
async def get_run(
    ctx: ContextDep, caller: CallerDep, tenant: str, run: str, wait: Wait = 0
) -> Record:
    """The run's record. With `wait`, the reply is held until the run ends."""
    return await _long_poll(
        lambda: requests.get(ctx, caller, tenant, run),
        lambda record: record["status"] not in OPEN,
        wait,
    )


@router.get("/runs/{run}/log")
async def read_log(
    ctx: ContextDep, caller: CallerDep, tenant: str, run: str, offset: Offset = 0, wait: Wait = 0
) -> LogPage:
    """A page of output. With `wait`, the reply is held until there is output or the run ends."""
    return await _long_poll(
        lambda: logs.read(ctx, caller, tenant, run, offset),
        lambda page: bool(page["chunks"]) or page["finished"],
        wait,
    )


async def _long_poll(fetch: Callable[[], T], ready: Callable[[T], bool], wait: float) -> T:
    """Poll with a growing interval, and hold no thread between polls."""
    began = time.monotonic()
    while not ready(result := await run_in_threadpool(fetch)):
        if (waited := time.monotonic() - began) >= wait:
            break
        await anyio.sleep(min(0.03 + waited / 20, 0.5))
    return result
