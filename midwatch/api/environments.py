"""Routes for a task's installed dependencies."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep
from midwatch.model.dependencies.types import Environment
from midwatch.service.dependencies import packages

router = APIRouter(prefix=TENANT, tags=["tasks"])


@router.get("/tasks/{task}/dependencies")
def get_dependencies(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> Environment:
    """The packages that the approved revision runs with, and their latest build."""
    return packages.get(ctx, caller, tenant, task)


@router.post("/tasks/{task}/dependencies/update")
def update_dependencies(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> Environment:
    """Start a build that resolves the versions again. Runs keep the old ones until it is ready."""
    return packages.update(ctx, caller, tenant, task)
