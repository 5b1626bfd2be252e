import asyncio
import secrets
from contextlib import nullcontext
from datetime import timedelta

import pytest
from structlog.testing import capture_logs
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from midwatch.worker import main


@workflow.defn
class OneStep:
    @workflow.run
    async def run(self):
        await workflow.execute_activity("step", start_to_close_timeout=timedelta(minutes=10))


@pytest.mark.parametrize("error", [None, OSError])
def test_a_step_that_ignores_cancellation_does_not_keep_the_worker_from_exiting(
    temporal, monkeypatch, error
):
    monkeypatch.setattr(main, "_SHUTDOWN_SECONDS", 1)
    started, queue = asyncio.Event(), secrets.token_hex()

    @activity.defn
    async def step():
        started.set()
        try:
            await asyncio.Future()
        finally:
            await asyncio.Future()  # Until the event loop closes.

    async def until_the_step_runs(client):
        handle = await client.start_workflow(OneStep.run, id=queue, task_queue=queue)
        await started.wait()
        await handle.terminate()
        if error:
            raise error

    async def serve():
        client = await Client.connect(temporal.temporal_address)
        flows = {"workflows": [OneStep], "workflow_runner": UnsandboxedWorkflowRunner()}
        workers = [
            Worker(client, task_queue=queue, activities=[step], **flows),
            Worker(client, task_queue="other", activities=[step]),
        ]
        await main.run_workers(workers, until_the_step_runs(client))

    with capture_logs() as logged, pytest.raises(error) if error else nullcontext():
        asyncio.run(serve())
    assert ["did not shut down in time" in line["event"] for line in logged] == [True]
