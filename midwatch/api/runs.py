"""Routes for runs and their logs."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit, StrictBody
from midwatch.api.long_polls import LongPollsDep
from midwatch.model.fields import Instant, Text
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.runs.run import OPEN, LogPage, Record, Status
from midwatch.service import logs
from midwatch.service.runs import requests

router = APIRouter(prefix=TENANT, tags=["runs"])

Wait = Annotated[float, Query(ge=0, le=30, description="Seconds to wait for something new.")]
Offset = Annotated[int, Query(ge=-(2**62), le=2**62, description="From the end, if negative.")]


class RunRequest(StrictBody):
    task: str
    params: dict[str, str] = Field({})
    id: Text | None = Field(
        None,
        min_length=1,
        max_length=200,
        description="An idempotency key: it starts at most one run.",
    )
    at: Instant | None = None
    for_time: Text | None = Field(
        None, alias="for", description="A date or a time that the run stands for."
    )
    pipeline: bool = Field(False, description="Start the task's roots, and give the first.")


@router.post("/runs")
def start_run(ctx: ContextDep, caller: CallerDep, tenant: str, body: RunRequest) -> Record:
    """Queue a run. If it is then refused, its record says why."""
    return requests.start(
        ctx,
        caller,
        tenant,
        body.task,
        body.params,
        key=body.id,
        at=body.at,
        for_time=body.for_time,
        pipeline=body.pipeline,
    )


@router.get("/runs")
def list_runs(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    task: str | None = None,
    status: Status | None = None,
    since: Instant | None = None,
    backfill: Text | None = None,
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[Record]:
    """Records, newest first."""
    return requests.listing(
        ctx,
        caller,
        tenant,
        task=task,
        status=status,
        since=since,
        backfill=backfill,
        after=after,
        limit=limit,
    )


@router.get("/runs/{run}")
async def get_run(
    ctx: ContextDep, caller: CallerDep, polls: LongPollsDep, tenant: str, run: str, wait: Wait = 0
) -> Record:
    """The run's record. With `wait`, the reply is held until the run ends."""
    record = await run_in_threadpool(requests.get, ctx, caller, tenant, run)
    if wait and record["status"] in OPEN:
        await polls.wait(caller, run, wait)
        return await run_in_threadpool(requests.get, ctx, caller, tenant, run)
    return record


@router.get("/runs/{run}/log")
async def read_log(
    ctx: ContextDep,
    caller: CallerDep,
    polls: LongPollsDep,
    tenant: str,
    run: str,
    offset: Offset = 0,
    wait: Wait = 0,
) -> LogPage:
    """A page of output. With `wait`, the reply is held until there is output or the run ends."""
    page = await run_in_threadpool(logs.read, ctx, caller, tenant, run, offset)
    if wait and not (page["chunks"] or page["finished"]):
        await polls.wait(caller, run, wait, log_size=max(page["size"], offset))
        return await run_in_threadpool(logs.read, ctx, caller, tenant, run, offset)
    return page
