"""The steps that any worker can take, since they need no sandbox."""

from collections.abc import Callable
from typing import Any

from temporalio import activity

from midwatch.activities.threads import blocking, this_workflow
from midwatch.model.runs.activity_io import Order, Request, Settlement, Verdict
from midwatch.service.context import Site
from midwatch.service.runs import admission, settlement, temporal_updates
from midwatch.service.runs.ownership import owned_run


class Decisions:
    def __init__(self, site: Site) -> None:
        self._site = site

    def all(self) -> list[Callable[..., Any]]:
        return [self.admit, self.settle, self.control]

    @activity.defn
    async def admit(self, request: Request) -> Verdict:
        workflow = this_workflow()
        return await blocking(
            lambda: admission.admit(self._site, workflow, request), request.run_id
        )

    @activity.defn
    async def settle(self, ending: Settlement) -> Verdict:
        workflow, attempt = this_workflow(), ending.attempt

        def settle() -> Verdict:
            owned_run(self._site, attempt.run_id, workflow)
            return settlement.settle(self._site, attempt, ending.outcome)

        return await blocking(settle, attempt.run_id)

    @activity.defn
    async def control(self, order: Order) -> Any:
        workflow = this_workflow()
        return await blocking(
            lambda: temporal_updates.obey(self._site, workflow, order), order.run_id
        )
