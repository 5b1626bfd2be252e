"""Routes for pipeline runs and backfills."""

from datetime import date

from fastapi import APIRouter
from pydantic import Field

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit, StrictBody
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.pipelines.views import MAX_PARALLEL, BackfillPlan, BackfillView, Pipeline
from midwatch.model.runs.run import Record
from midwatch.service.pipelines import backfilling, pipeline_runs

router = APIRouter(prefix=TENANT, tags=["pipelines"])


class BackfillRequest(StrictBody):
    task: str
    first: date
    last: date
    parallel: int = Field(1, ge=1, le=MAX_PARALLEL)
    rerun: bool = False
    params: dict[str, str] = Field({})


@router.get("/runs/{run}/pipeline")
def get_pipeline(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Pipeline:
    """The pipeline run that this run is part of."""
    return pipeline_runs.get(ctx, caller, tenant, run)


@router.post("/runs/{run}/retry")
def retry_run(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Record:
    """Queue another run of its task, with the same time, params and event."""
    return pipeline_runs.retry(ctx, caller, tenant, run)


@router.post("/backfills")
def start_backfill(
    ctx: ContextDep, caller: CallerDep, tenant: str, body: BackfillRequest
) -> BackfillView:
    """Run each due time of those days that has no success. Both days are included."""
    return backfilling.start(ctx, caller, tenant, backfilling.Wanted(**dict(body)))


@router.post("/backfills/plan")
def plan_backfill(
    ctx: ContextDep, caller: CallerDep, tenant: str, body: BackfillRequest
) -> BackfillPlan:
    """What that backfill would run. This changes nothing."""
    return backfilling.plan(ctx, caller, tenant, backfilling.Wanted(**dict(body)))


@router.get("/tasks/{task}/backfills")
def list_backfills(
    ctx: ContextDep,
    caller: CallerDep,
    tenant: str,
    task: str,
    after: After = None,
    limit: Limit = PAGE_SIZE,
) -> Page[BackfillView]:
    """Newest first."""
    return backfilling.listing(ctx, caller, tenant, task, after, limit)


@router.get("/backfills/{backfill}")
def get_backfill(ctx: ContextDep, caller: CallerDep, tenant: str, backfill: str) -> BackfillView:
    return backfilling.get(ctx, caller, tenant, backfill)


@router.post("/backfills/{backfill}/cancel")
def cancel_backfill(ctx: ContextDep, caller: CallerDep, tenant: str, backfill: str) -> BackfillView:
    """Start no more of its due times, and cancel its runs."""
    return backfilling.cancel(ctx, caller, tenant, backfill)
