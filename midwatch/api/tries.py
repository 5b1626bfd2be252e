"""Routes for trying a task that is not applied."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Base64Bytes, Field

from midwatch.api.dependencies import TENANT, CallerDep, ContextDep, StrictBody
from midwatch.api.limits import body_limit
from midwatch.api.tasks import TaskUpload
from midwatch.model.dependencies.types import Environment
from midwatch.model.fields import Text
from midwatch.model.review.types import TryReview
from midwatch.model.runs.run import Record
from midwatch.model.runs.tries import Learned, Shell, TryOptions
from midwatch.model.skill import MAX_SKILL_BYTES
from midwatch.model.units import KiB
from midwatch.service.attempts import terminal
from midwatch.service.dependencies import packages
from midwatch.service.tasks import tries

router = APIRouter(prefix=TENANT, tags=["tries"])

_Cells = Annotated[int, Field(ge=1, le=10_000)]


class TerminalSize(StrictBody):
    rows: _Cells
    columns: _Cells


class ShellRequest(TerminalSize):
    term: str = Field("xterm", pattern=r"^[A-Za-z0-9.+_-]{1,64}$")


class TerminalInput(TerminalSize):
    number: int = Field(ge=1, lt=2**31, description="Counts up. A repeated one is ignored.")
    data: Base64Bytes = Field(b"", max_length=64 * KiB)


class Draft(TaskUpload):
    task: str


class TryRequest(Draft):
    digest: str | None = Field(None, description="Refuse the try unless it has this digest.")
    params: dict[str, str] = Field({})
    for_time: Text | None = Field(None, alias="for", description="The time that it stands for.")
    learn: bool = False
    shell: ShellRequest | None = None


@router.post("/tries/review", openapi_extra=body_limit(2 * MAX_SKILL_BYTES))
def review_try(ctx: ContextDep, caller: CallerDep, tenant: str, body: Draft) -> TryReview:
    """What a try would run, and how that differs from the caller's last. This stores nothing."""
    return tries.review(ctx, caller, tenant, body.task, body.draft())


@router.post("/tries", openapi_extra=body_limit(2 * MAX_SKILL_BYTES))
def start_try(ctx: ContextDep, caller: CallerDep, tenant: str, body: TryRequest) -> Record:
    """Approve this revision for one run, which commits and delivers nothing, and queue that."""
    given = body.shell
    shell = Shell(term=given.term, rows=given.rows, columns=given.columns) if given else None
    options = TryOptions(learn=body.learn, shell=shell)
    return tries.start(
        ctx,
        caller,
        tenant,
        body.task,
        body.draft(),
        options,
        params=body.params,
        digest=body.digest,
        for_time=body.for_time,
    )


@router.get("/tries/{run}/learned")
def get_learned(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Learned:
    """The narrowest `allow` and `write` that would have sufficed for a run that has ended."""
    return tries.learned(ctx, caller, tenant, run)


@router.get("/tries/{run}/dependencies")
def get_try_dependencies(ctx: ContextDep, caller: CallerDep, tenant: str, run: str) -> Environment:
    """The packages of the revision that is tried, and their latest build."""
    return packages.of_run(ctx, caller, tenant, run)


@router.post("/tries/{run}/input", status_code=204)
def send_input(
    ctx: ContextDep, caller: CallerDep, tenant: str, run: str, body: TerminalInput
) -> None:
    """Type into a try's shell, and set its terminal's size. The output is the run's log."""
    terminal.send(ctx, caller, tenant, run, body.number, body.data, (body.rows, body.columns))
