"""Routes for reviews."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep
from midwatch.model.review.types import Review
from midwatch.service.tasks import review

router = APIRouter(prefix=TENANT, tags=["tasks"])


@router.get("/tasks/{task}/review")
def review_task(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> Review:
    """The newest revision: its files, permissions, red flags, and changes from the approved one."""
    return review.review(ctx, caller, tenant, task)
