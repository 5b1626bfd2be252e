"""The steps that only the host with the attempt's sandbox can take."""

from collections.abc import Callable
from typing import Any, TypeVar

from temporalio import activity

from midwatch.activities.threads import blocking, joined, this_workflow
from midwatch.model.runs.activity_io import Execution
from midwatch.model.runs.run import Attempt
from midwatch.service.attempts import execution, steps
from midwatch.service.attempts.executor import Executor
from midwatch.service.runs.ownership import owned_run

T = TypeVar("T")


class Sandboxed:
    def __init__(self, host: Executor) -> None:
        self._host = host

    def all(self) -> list[Callable[..., Any]]:
        return [
            self.provision,
            self.sync_in,
            self.issue_token,
            self.execute,
            self.sync_out,
            self.destroy,
        ]

    @activity.defn
    async def provision(self, attempt: Attempt) -> dict[str, str]:
        return await self._step(steps.provision, attempt)

    @activity.defn
    async def sync_in(self, attempt: Attempt) -> None:
        return await self._step(steps.sync_in, attempt)

    @activity.defn
    async def issue_token(self, attempt: Attempt) -> dict[str, str]:
        return await self._step(steps.issue_token, attempt)

    @activity.defn
    async def execute(self, attempt: Attempt) -> Execution:
        return await self._step(
            execution.execute, attempt, lambda: self._host.progress.get(attempt, "")
        )

    @activity.defn
    async def sync_out(self, attempt: Attempt) -> None:
        return await self._step(steps.sync_out, attempt)

    @activity.defn
    async def destroy(self, attempt: Attempt) -> None:
        return await self._step(steps.destroy, attempt)

    async def _step(
        self,
        step: Callable[[Executor, Attempt], T],
        attempt: Attempt,
        progress: Callable[[], str] | None = None,
    ) -> T:
        workflow = this_workflow()
        await blocking(lambda: owned_run(self._host.ctx, attempt.run_id, workflow))
        return await joined(self._host.once(step, attempt), progress)
