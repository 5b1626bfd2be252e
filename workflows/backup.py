"""`BackUp`: one of the regular backups, on the host that has their folder."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

with workflow.unsafe.imports_passed_through():
    from midwatch.model.runs.temporal_names import host_queue
    from midwatch.model.schedules.backups import ACTIVITY, TRIES, WORKFLOW


@workflow.defn(name=WORKFLOW)
class BackUp:
    # The input is untyped: one that failed to decode would stall the workflow, not fail it.
    @workflow.run
    async def run(self, host_id: Any = None) -> Any:
        return await workflow.execute_activity(
            ACTIVITY,
            task_queue=host_queue(str(host_id)),
            summary="Copy the records and the new objects",
            schedule_to_start_timeout=timedelta(minutes=5),
            start_to_close_timeout=timedelta(days=3),
            heartbeat_timeout=timedelta(minutes=1),
            retry_policy=RetryPolicy(timedelta(seconds=20), maximum_attempts=TRIES),
        )
