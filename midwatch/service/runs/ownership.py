"""Only one workflow execution may act for a run."""

from dataclasses import dataclass

from midwatch.model.errors import Fenced
from midwatch.records import runs
from midwatch.records.runs import Run
from midwatch.service.context import Context


@dataclass(frozen=True)
class Workflow:
    id: str
    run_id: str


def check_owner(run: Run, workflow: Workflow) -> Run:
    """A reset gives a workflow a new Temporal run id, so it no longer owns the run."""
    if run.workflow_run_id != workflow.run_id:
        raise Fenced(
            f"This workflow was reset, and run {run.id} cannot be continued; "
            f"start a new run, with `midwatch run {run.task}` or as a new workflow."
        )
    return run


def owned_run(ctx: Context, run_id: str, workflow: Workflow) -> Run:
    with ctx.db.read() as tx:
        return check_owner(runs.get(tx, run_id), workflow)
