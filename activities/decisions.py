"""The steps that any worker can take, since they need no sandbox."""

from collections.abc import Callable
from typing import Any

from temporalio import activity

from midwatch.activities.threads import blocking, this_workflow
from midwatch.model.runs.activity_io import ControlCommand, NextAction, Request, Settlement
from midwatch.service.context import Context
from midwatch.service.runs import admission, settlement, temporal_updates
from midwatch.service.runs.ownership import owned_run


class Decisions:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    def all(self) -> list[Callable[..., Any]]:
        return [self.admit, self.settle, self.control]

    @activity.defn
    async def admit(self, request: Request) -> NextAction:
        workflow = this_workflow()
        return await blocking(lambda: admission.admit(self._ctx, workflow, request), request.run_id)

    @activity.defn
    async def settle(self, ending: Settlement) -> NextAction:
        workflow, attempt = this_workflow(), ending.attempt

        def settle() -> NextAction:
            owned_run(self._ctx, attempt.run_id, workflow)
            return settlement.settle(self._ctx, attempt, ending.outcome)

        return await blocking(settle, attempt.run_id)

    @activity.defn
    async def control(self, order: ControlCommand) -> Any:
        workflow = this_workflow()
        return await blocking(
            lambda: temporal_updates.handle_update(self._ctx, workflow, order), order.run_id
        )
