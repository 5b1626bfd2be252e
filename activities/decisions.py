"""The activities that any worker can run, since they need no sandbox."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from temporalio import activity

from midwatch.activities.threads import blocking, this_workflow
from midwatch.model.runs.activity_io import ControlCommand, NextAction, Request, Settlement
from midwatch.model.runs.run import Status
from midwatch.service.context import Context
from midwatch.service.runs import admission, settlement, temporal_updates
from midwatch.service.runs.ownership import Workflow, owned_run

T = TypeVar("T")

CONCURRENCY = 16  # Of each kind. More would only queue for the database.


class Decisions:
    """Each kind of work has its own limit, so commits that wait for storage delay nothing else."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._limits = defaultdict[str, threading.Semaphore](
            lambda: threading.Semaphore(CONCURRENCY)
        )

    def all(self) -> list[Callable[..., Any]]:
        return [self.admit, self.settle, self.control]

    @activity.defn
    async def admit(self, request: Request) -> NextAction:
        return await self._run("admit", admission.admit, request, request.run_id)

    @activity.defn
    async def settle(self, ending: Settlement) -> NextAction:
        kind = "commit" if ending.outcome.status is Status.SUCCEEDED else "close"
        return await self._run(kind, _settle, ending, ending.attempt.run_id)

    @activity.defn
    async def control(self, command: ControlCommand) -> Any:
        return await self._run("control", temporal_updates.handle_update, command, command.run_id)

    async def _run(
        self,
        kind: str,
        use_case: Callable[[Context, Workflow, Any], T],
        argument: object,
        run_id: str | None,
    ) -> T:
        workflow, limit = this_workflow(), self._limits[kind]

        def work() -> T:
            with limit:
                return use_case(self._ctx, workflow, argument)

        return await blocking(work, run_id)


def _settle(ctx: Context, workflow: Workflow, ending: Settlement) -> NextAction:
    owned_run(ctx, ending.attempt.run_id, workflow)
    return settlement.settle(ctx, ending.attempt, ending.outcome)
