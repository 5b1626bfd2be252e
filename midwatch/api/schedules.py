"""Routes: pausing schedules, and the overnight report."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep
from midwatch.model.fields import Instant
from midwatch.model.reports.overnight import Overnight
from midwatch.model.schedules.upcoming import Upcoming
from midwatch.service.reports import overnight
from midwatch.service.schedules import schedule_state

router = APIRouter(prefix=TENANT, tags=["schedules"])


@router.post("/tasks/{task}/schedule/pause")
def pause_schedule(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> Upcoming:
    """Stop the task's schedule. Times that pass meanwhile are not due, and leave no record."""
    return schedule_state.set_paused(ctx, caller, tenant, task, True)


@router.post("/tasks/{task}/schedule/resume")
def resume_schedule(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> Upcoming:
    """Resume the schedule from its next time."""
    return schedule_state.set_paused(ctx, caller, tenant, task, False)


@router.get("/overnight")
def get_overnight(
    ctx: ContextDep, caller: CallerDep, tenant: str, since: Instant | None = None
) -> Overnight:
    """What ran, failed, changed, was blocked and cost; by default since 18:00 UTC yesterday."""
    return overnight.overnight(ctx, caller, tenant, since)
