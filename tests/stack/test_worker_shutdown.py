import asyncio
from datetime import timedelta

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


def test_a_step_that_ignores_cancellation_does_not_keep_the_worker_from_exiting(
    temporal, monkeypatch
):
    monkeypatch.setattr(main, "_SHUTDOWN_SECONDS", 1)
    started = asyncio.Event()

    @activity.defn
    async def step():
        started.set()
        try:
            await asyncio.Future()
        finally:
            await asyncio.Future()  # Until the event loop closes.

    async def serve():
        client = await Client.connect(temporal.temporal_address)
        flows = {"workflows": [OneStep], "workflow_runner": UnsandboxedWorkflowRunner()}
        other = Worker(client, task_queue="other", activities=[step])
        stuck = Worker(client, task_queue="stuck", activities=[step], **flows)
        async with main.polling(other, stuck):
            handle = await client.start_workflow(OneStep.run, id="stuck", task_queue="stuck")
            await started.wait()
        await handle.terminate()

    with capture_logs() as logged:
        asyncio.run(serve())
    assert ["did not shut down in time" in line["event"] for line in logged] == [True]
