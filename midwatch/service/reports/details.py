"""What a page about one run or one task shows beyond its record."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from midwatch.model.access import Caller, Right
from midwatch.model.errors import NotFound
from midwatch.model.files.types import RejectedPath
from midwatch.model.llm.unmetered import remedy_for
from midwatch.model.network.egress_log import Denial
from midwatch.model.review.comparison import sources
from midwatch.model.review.types import Source
from midwatch.model.runs.run import ACTIVE, Record, Restriction, TaskView, no_files
from midwatch.model.task import TaskSpec
from midwatch.records import attempts, egress, gates, runs, snapshots, tasks, tenants
from midwatch.records.attempts import AttemptRow
from midwatch.records.gates import Gate
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.runs import requests
from midwatch.service.runs.gates import POLICY
from midwatch.service.tasks import revisions

_HOST_STEPS = ("provision", "sync_in", "issue_token", "execute", "sync_out", "destroy")


class StepTiming(NamedTuple):
    name: str
    attempt: int | None
    start: datetime
    end: datetime | None  # None while the step is running.


@dataclass(frozen=True)
class RunDetail:
    record: Record
    actor: str
    params: dict[str, str]
    secrets: tuple[str, ...]
    restrictions: Restriction
    steps: list[StepTiming]
    workflow_run_id: str | None
    gates: list[Gate]  # Those that asked a person, oldest first.
    task_exists: bool
    rejected: list[RejectedPath]  # Known before the run ends, unlike the record's.


@dataclass(frozen=True)
class TaskDetail:
    view: TaskView
    spec: TaskSpec  # The approved revision, or else the newest.
    pipeline_params: dict[str, str]  # Its own, and those of the tasks before it.


def run(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> RunDetail:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        found = runs.named(tx, tenant.id, run_id)
        snapshot = snapshots.find(tx, run_id=found.id) if found.status in ACTIVE else None
        return RunDetail(
            requests.record(tx, found),
            found.actor,
            found.params,
            tasks.spec_of(tx, found).secrets if found.digest else (),
            found.restrictions,
            _steps(found, attempts.of_run(tx, found.id), ctx.now()),
            found.workflow_run_id,
            [gate for gate in gates.matching(tx, run_id=found.id) if gate.decided_by != POLICY],
            tasks.find(tx, tenant.id, found.task) is not None,
            snapshot.rejected if snapshot else (found.files or no_files())["rejected"],
        )


def task(ctx: Context, caller: Caller, tenant_name: str, name: str) -> TaskDetail:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        found = tasks.named(tx, tenant.id, name)
        params = requests.pipeline_params(tx, tenant.id, name)
        return TaskDetail(revisions.view(ctx, tx, found), tasks.spec_in_force(tx, found), params)


def changes_since(
    ctx: Context, caller: Caller, tenant_name: str, old_digest: str, new_digest: str
) -> list[Source] | None:
    """How one revision differs from another. None if either is unknown or was pruned."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    try:
        new = revisions.contents(ctx, tenant.id, new_digest)
        old = revisions.contents(ctx, tenant.id, old_digest)
    except (ValueError, NotFound):
        return None
    return [source for source in sources(new, old) if source["change"]]


def tenant_of_run(ctx: Context, caller: Caller, run_id: str) -> str | None:
    """For an operator, who may follow a link to any tenant's run."""
    caller.require(Right.OPERATE)
    with ctx.db.read() as tx:
        found = runs.find(tx, id=run_id) if run_id.isalnum() else None
        return tenants.get(tx, found.tenant_id).name if found else None


def _steps(run: Run, attempt_rows: list[AttemptRow], now: datetime) -> list[StepTiming]:
    taken = [
        StepTiming(name, row.number, *map(datetime.fromisoformat, row.steps[name]))
        for row in attempt_rows
        for name in _HOST_STEPS
        if name in row.steps
    ]
    began = max(run.queued_at, run.scheduled_for or run.queued_at)
    if not attempt_rows:
        was_due = began <= (run.finished_at or now)
        return [StepTiming("admit", None, began, run.finished_at)] if was_due else []
    admitted = taken[0].start if taken else run.admitted_at or began
    steps = [StepTiming("admit", None, min(began, admitted), admitted), *taken]
    latest = steps[-1].end or began
    if run.finished_at:
        steps.append(StepTiming("settle", None, min(latest, run.finished_at), run.finished_at))
    elif run.status in ACTIVE:
        following = (name for name in _HOST_STEPS if name not in attempt_rows[-1].steps)
        steps.append(StepTiming(next(following, "settle"), attempt_rows[-1].number, latest, None))
    return steps


def denials(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> list[Denial]:
    """The requests that the gateway denied, in the order in which each kind first occurred."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        found = egress.denials_of(tx, runs.named(tx, tenant.id, run_id).id)
    for denial in found:
        if remedy := remedy_for(denial):
            denial["remedy"] = remedy
    return found
