"""The bond between a run's row and the one workflow execution that may act for it."""

from dataclasses import dataclass

from midwatch.model.errors import Fenced
from midwatch.model.runs.activity_io import NextAction, Placement
from midwatch.model.runs.run import OPEN, Status
from midwatch.model.units import format_time
from midwatch.records import runs
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.context import Context
from midwatch.service.runs.requests import record


@dataclass(frozen=True)
class Workflow:
    id: str
    run_id: str


def check_owner(run: Run, workflow: Workflow) -> Run:
    """A reset gives a workflow a new run id, and with it no claim to the slot or the bill."""
    if run.workflow_run_id != workflow.run_id:
        raise Fenced(
            f"This workflow was reset, and run {run.id} cannot be taken up again; "
            f"start a new run, with `midwatch run {run.task}` or as a new workflow."
        )
    return run


def owned_run(ctx: Context, run_id: str, workflow: Workflow) -> Run:
    with ctx.db.read() as tx:
        return check_owner(runs.get(tx, run_id), workflow)


def verdict(ctx: Context, tx: Transaction, run: Run) -> NextAction:
    """What the workflow of a run that has just been through `admit` does next."""
    if run.status not in OPEN:
        return ended(tx, run)
    if run.status is not Status.QUEUED and run.host_id:
        placement = Placement(run.current, run.host_id, ctx.settings.host_grace.total_seconds())
        return NextAction(run.id, f"Attempt {run.attempt} has a slot.", placement)
    if run.admitted_at is None and run.scheduled_for:
        delay = max(0, (run.scheduled_for - ctx.now()).total_seconds())
        return NextAction(run.id, f"Due at {format_time(run.scheduled_for)}.", sleep_seconds=delay)
    return NextAction(run.id, f"Waits for run {run.behind}." if run.behind else "Waits for a slot.")


def ended(tx: Transaction, run: Run) -> NextAction:
    made = f"It made version {run.version} of {run.workspace}." if run.version else None
    return NextAction(
        run.id, run.message or made or "It changed no file.", record=dict(record(tx, run))
    )
