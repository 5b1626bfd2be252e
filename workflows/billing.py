"""Pushes the ledger to a billing system until no event is left, retrying without limit."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

with workflow.unsafe.imports_passed_through():
    from midwatch.model.billing.export import ACTIVITY, WORKFLOW

_BATCHES_PER_HISTORY = 500


@workflow.defn(name=WORKFLOW)
class PushLedger:
    @workflow.run
    async def run(self) -> None:
        for _ in range(_BATCHES_PER_HISTORY):
            more = await workflow.execute_activity(
                ACTIVITY,
                result_type=bool,
                summary="Send the next events of the ledger",
                start_to_close_timeout=timedelta(minutes=3),
                retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=5)),
            )
            if not more:
                return
        workflow.continue_as_new()
