"""A developer at Temporal's UI: starting, cancelling, terminating and resetting runs."""

import json
import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError

from tests.support import eventually
from tests.support.runs import attempts_of, bills_of, containers_of, printed, workflow

NOTHING = object()


def start(stack, typed):
    """As the UI does: one payload or none, and an id that Midwatch has never seen."""
    started = {"workflow_id": str(uuid.uuid4())}
    arguments = [] if typed is NOTHING else [typed]
    stack.ctx.temporal.call(
        lambda client: client.start_workflow(
            "RunTask", args=arguments, id=started["workflow_id"], task_queue="midwatch"
        )
    )
    return started


def failure(stack, record):
    with pytest.raises(WorkflowFailureError) as caught:
        workflow(stack, record, lambda handle: handle.result())
    return caught.value.cause


def sleeper(midwatch):
    record = midwatch.client.runs.start(midwatch.task(command="echo up; sleep 900"))
    printed(midwatch.client, record["id"], "up")
    return record


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (NOTHING, 'it is missing; type it like {"tenant": "default", "task": '),
        ({}, "must be names in quotes; type it like {"),
        ("nightly-report", "not a JSON object; type it like {"),
        ({"tenant": "default", "tsak": "x"}, '(is "task" meant?); type it like {'),
        ({"tenant": "default", "task": "no-such-task"}, "There is no task no-such-task; "),
        ({"tenant": "nobody", "task": "x"}, "There is no tenant nobody; type the input like {"),
        ({"task": "x", "params": {"N": 5}}, "values in quotes; type it like {"),
        ({"task": "x", "command": "id"}, '"command" is not one of its keys'),
        ({"task": "x", "allow": ["*"]}, '"allow" is not one of its keys'),
        ({"task": "x", "run_id": "abc"}, '"run_id" is not one of its keys'),
    ],
)
def test_wrong_input_fails_the_workflow_and_says_what_to_type(stack, typed, said):
    assert said in failure(stack, start(stack, typed)).message


def test_a_failed_run_fails_its_workflow_with_the_record_and_shows_its_last_lines(midwatch, stack):
    task = midwatch.task(command="echo '```'; echo the $WHAT broke; exit 3", params={"WHAT": ""})
    started = start(stack, {"tenant": midwatch.tenant, "task": task, "params": {"WHAT": "pump"}})
    error = failure(stack, started)
    [record] = midwatch.client.runs.list()
    assert (error.type, error.details) == ("exit_code", (record,))
    assert error.message.startswith("exit_code: The job exited with 3")
    assert (record["trigger"], record["workflow_id"]) == ("temporal", started["workflow_id"])

    shown = workflow(
        stack,
        record,
        lambda handle: handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata),
    )
    assert shown.current_details.startswith("**failed**")
    assert "    ```\n    the pump broke" in shown.current_details

    async def search(client):
        query = f"MidwatchTenant = '{midwatch.tenant}' AND MidwatchTask = '{task}'"
        return [found.id async for found in client.list_workflows(query)]

    assert eventually(lambda: stack.ctx.temporal.call(search)) == [started["workflow_id"]]


def test_cancelling_the_workflow_cancels_the_run(midwatch, stack):
    record = sleeper(midwatch)

    def heartbeat():
        [step] = workflow(stack, record, lambda h: h.describe()).raw_description.pending_activities
        return [json.loads(payload.data) for payload in step.heartbeat_details.payloads]

    assert eventually(heartbeat) == ["up"]
    workflow(stack, record, lambda handle: handle.cancel())
    assert failure(stack, record).details[0]["status"] == "cancelled"
    assert containers_of(stack, record["id"]) == []


def test_terminating_the_workflow_leaves_no_container_token_or_slot(midwatch, stack):
    record = sleeper(midwatch)
    workflow(stack, record, lambda handle: handle.terminate())
    record = midwatch.client.runs.wait(record["id"], timeout=60)
    assert (record["status"], record["reason"]) == ("failed", "terminated")
    assert containers_of(stack, record["id"]) == []
    assert [row.revoked for row in attempts_of(stack, record["id"])] == [True]
    assert len(bills_of(stack, record["id"])) == 1


@pytest.mark.parametrize("while_running", [True, False])
def test_a_workflow_reset_to_after_admit_runs_and_bills_nothing(midwatch, stack, while_running):
    record = (
        sleeper(midwatch)
        if while_running
        else midwatch("run", "--approve", "--", "true", json=True)
    )
    events = workflow(stack, record, lambda handle: handle.fetch_history()).events
    admitted = next(e for e in events if e.HasField("activity_task_completed_event_attributes"))
    point = next(
        e
        for e in events[admitted.event_id :]
        if e.HasField("workflow_task_completed_event_attributes")
    )
    reset = ResetWorkflowExecutionRequest(
        namespace="default",
        workflow_execution=WorkflowExecution(workflow_id=record["workflow_id"]),
        workflow_task_finish_event_id=point.event_id,
        request_id=str(uuid.uuid4()),
    )
    stack.ctx.temporal.call(lambda client: client.workflow_service.reset_workflow_execution(reset))

    assert "start a new run" in failure(stack, record).message
    record = midwatch.client.runs.wait(record["id"], timeout=60)
    assert record["reason"] == ("terminated" if while_running else None)
    assert (record["attempts"], len(midwatch.client.runs.list())) == (1, 1)
    assert len(bills_of(stack, record["id"])) == 1
    assert containers_of(stack, record["id"]) == []
