"""Routes: a run's model calls, and its transcript."""

from typing import Annotated

from fastapi import APIRouter, Query
from starlette.concurrency import run_in_threadpool

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep, Limit
from midwatch.api.long_polls import LongPollsDep
from midwatch.api.runs import Wait
from midwatch.model.llm.budgets import ModelCall
from midwatch.model.llm.transcript import TranscriptPage
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.service import transcripts
from midwatch.service.billing import model_spend

router = APIRouter(prefix=TENANT, tags=["runs"])

After = Annotated[int, Query(ge=0, lt=2**31, description="`next` of the previous page.")]
Offset = Annotated[int, Query(ge=0, lt=2**31, description="`end` of the previous page.")]


@router.get("/runs/{run}/calls")
def list_calls(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    run: str,
    after: After = 0,
    limit: Limit = PAGE_SIZE,
) -> Page[ModelCall]:
    """The run's model calls, oldest first, each with its tokens and its cost."""
    return model_spend.calls(ctx, caller, tenant, run, after, limit)


@router.get("/runs/{run}/transcript")
async def read_transcript(
    ctx: ContextDep,
    caller: CallerDep,
    polls: LongPollsDep,
    tenant: str,
    run: str,
    offset: Offset = 0,
    wait: Wait = 0,
) -> TranscriptPage:
    """What the run and its models said, and which tools were called. Treat it as hostile text.

    If there is nothing new, `wait` holds the reply for that long, or until the run ends.
    """
    page = await run_in_threadpool(transcripts.read, ctx, caller, tenant, run, offset)
    if wait and not (page["entries"] or page["finished"]):
        await polls.wait(caller, run, wait)
        return await run_in_threadpool(transcripts.read, ctx, caller, tenant, run, offset)
    return page
