"""Routes: pausing schedules, and what came of the night."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, CallerDep, SiteDep
from midwatch.model.fields import Instant
from midwatch.model.overnight import Overnight
from midwatch.model.upcoming import Upcoming
from midwatch.service import overnight, schedules

router = APIRouter(prefix=TENANT, tags=["schedules"])


@router.post("/tasks/{task}/schedule/pause")
def pause_schedule(site: SiteDep, caller: CallerDep, tenant: str, task: str) -> Upcoming:
    """Stop the task's schedule. Times that pass meanwhile are not due, and leave no record."""
    return schedules.set_paused(site, caller, tenant, task, True)


@router.post("/tasks/{task}/schedule/resume")
def resume_schedule(site: SiteDep, caller: CallerDep, tenant: str, task: str) -> Upcoming:
    """Go on with the schedule from its next time."""
    return schedules.set_paused(site, caller, tenant, task, False)


@router.get("/overnight")
def get_overnight(
    site: SiteDep, caller: CallerDep, tenant: str, since: Instant | None = None
) -> Overnight:
    """What ran, failed, changed, was blocked and cost; by default since 18:00 UTC yesterday."""
    return overnight.overnight(site, caller, tenant, since)
