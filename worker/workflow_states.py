"""Asks Temporal what has become of the workflows of open runs."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.runs.run import Outcome, Reason, Status
from midwatch.records.runs import Run

# For a closed workflow, the outcome that it gives a run that is still open.
WorkflowState = Literal["running", "lost"] | Outcome

_TERMINATED = Outcome(
    Status.FAILED,
    Reason.TERMINATED,
    "Its workflow was terminated or reset in Temporal; start a new run.",
)


async def workflow_states(client: Client, runs: Sequence[Run]) -> list[asyncio.Task[WorkflowState]]:
    """One finished task for each run, so that an error affects that run alone."""
    states = [asyncio.create_task(_state(client, run)) for run in runs]
    await asyncio.gather(*states, return_exceptions=True)
    return states


async def _state(client: Client, run: Run) -> WorkflowState:
    if run.workflow_run_id is None and run.wake_at:
        return "running"  # The outbox has yet to start it.
    handle = client.get_workflow_handle(run.workflow_id or run.id, run_id=run.workflow_run_id)
    try:
        match (await handle.describe()).status:
            case WorkflowExecutionStatus.RUNNING:
                return "running"
            case WorkflowExecutionStatus.COMPLETED | WorkflowExecutionStatus.FAILED:
                return _already_ended(await handle.result())
    except WorkflowFailureError as error:
        if isinstance(cause := error.cause, ApplicationError):
            if cause.details:
                return _already_ended(cause.details[0])
            return Outcome(Status.FAILED, Reason.PLATFORM, f"Its workflow failed: {cause.message}")
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return "lost"
    return _TERMINATED


def _already_ended(record: dict[str, Any]) -> Outcome:
    """The workflow has the run's final record, so the database is from before the run's end.

    As a platform fault, the attempt is not billed again and starts no follower again.
    """
    return Outcome(
        Status.FAILED,
        Reason.PLATFORM,
        f"It ended ({record['status']}) after the restored backup was made, so it is not run "
        "again; its workflow in Temporal has the record.",
    )
