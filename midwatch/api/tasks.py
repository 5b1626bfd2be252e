"""Routes for tasks."""

from fastapi import APIRouter
from pydantic import Base64Bytes, Field

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit, StrictBody
from midwatch.api.limits import body_limit
from midwatch.model.fields import Text
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.runs.run import TaskView
from midwatch.model.skill import MAX_SKILL_BYTES, SkillFile
from midwatch.model.task import TaskSpec
from midwatch.service.tasks import revisions

router = APIRouter(prefix=TENANT, tags=["tasks"])


class SkillUpload(StrictBody):
    path: str
    data: Base64Bytes
    executable: bool = False


class TaskUpload(StrictBody):
    spec: TaskSpec
    skill: list[SkillUpload] | None = None

    def draft(self) -> revisions.TaskDraft:
        files = [SkillFile(file.path, file.data, file.executable) for file in self.skill or ()]
        return revisions.TaskDraft(self.spec, None if self.skill is None else files)


class Application(StrictBody):
    tasks: dict[str, TaskUpload] = Field(max_length=10_000)
    source: Text | None = Field(None, max_length=8192, description="Names the file they are from.")
    prune: bool = Field(False, description="Remove the other tasks of that source.")
    dry_run: bool = Field(False, description="Change nothing, and say what would change.")


class OneOff(StrictBody):
    spec: TaskSpec
    approve: bool = Field(False, description="The caller's approval of exactly this.")


class Approval(StrictBody):
    digest: str


@router.post("/tasks", openapi_extra=body_limit(2 * MAX_SKILL_BYTES))
def apply_tasks(
    ctx: ContextDep, caller: CallerDep, tenant: str, body: Application
) -> list[TaskView]:
    """Create or update tasks, all or none. A new revision runs only once it is approved."""
    drafts = {name: task.draft() for name, task in body.tasks.items()}
    return revisions.apply(
        ctx, caller, tenant, drafts, source=body.source, prune=body.prune, dry_run=body.dry_run
    )


@router.post("/one-offs")
def apply_one_off(ctx: ContextDep, caller: CallerDep, tenant: str, body: OneOff) -> TaskView:
    """Create a task that is not listed, to run once."""
    return revisions.apply_one_off(ctx, caller, tenant, body.spec, approved=body.approve)


@router.get("/tasks")
def list_tasks(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[TaskView]:
    return revisions.listing(ctx, caller, tenant, after, limit)


@router.get("/tasks/{task}")
def get_task(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> TaskView:
    return revisions.get(ctx, caller, tenant, task)


@router.delete("/tasks/{task}", status_code=204)
def remove_task(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> None:
    """Remove a task and end its live runs. Its records and files stay."""
    revisions.remove(ctx, caller, tenant, task)


@router.put("/tasks/{task}/approval")
def approve_task(
    ctx: ContextDep, caller: CallerDep, tenant: str, task: str, body: Approval
) -> TaskView:
    """Approve the newest revision, if it has this digest."""
    return revisions.approve(ctx, caller, tenant, task, body.digest)


@router.delete("/tasks/{task}/approval")
def revoke_task(ctx: ContextDep, caller: CallerDep, tenant: str, task: str) -> TaskView:
    """Withdraw approval, and end the task's live runs."""
    return revisions.revoke(ctx, caller, tenant, task)
