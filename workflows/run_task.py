"""`RunTask`: one run of one task.

The database decides everything. This workflow calls `admit` and `settle`, runs the steps in
between on the host that it was given, and otherwise waits for a signal.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from midwatch.model.runs.activity_io import (
    ControlCommand,
    Execution,
    NextAction,
    Placement,
    Request,
    Settlement,
)
from midwatch.model.runs.run import Outcome, Status, went_well
from midwatch.model.runs.temporal_names import PIPELINE_ATTRIBUTE, WAKE, WORKFLOW
from midwatch.workflows import steps
from midwatch.workflows.display import Display
from midwatch.workflows.start import read_start, set_attributes


@workflow.defn(name=WORKFLOW)
class RunTask:
    def __init__(self) -> None:
        self._display = Display()
        self._run_id: str | None = None
        self._woken = False
        self._over = False

    # The input is untyped: one that failed to decode would stall the workflow, not fail it.
    @workflow.run
    async def run(self, typed: Any = None) -> dict[str, Any] | None:
        work = asyncio.create_task(self._run(read_start(typed)))
        while not work.done():
            try:
                await workflow.wait_condition(work.done)
            except asyncio.CancelledError:
                # A cancellation takes the same path as `midwatch cancel`, so no step is cut short.
                with suppress(ApplicationError):
                    await self._control("cancel")
        await workflow.wait_condition(workflow.all_handlers_finished)
        record = work.result()
        if record and not went_well(record["status"], record["reason"]):
            reason = record["reason"] or record["status"]
            raise ApplicationError(
                f"{reason}: {record['message']}", record, type=reason, non_retryable=True
            )
        return record

    async def _run(self, request: Request) -> dict[str, Any] | None:
        try:
            while True:
                action = await self._decide(steps.ADMIT, replace(request, run_id=self._run_id))
                if action.placement:
                    action = await self._settle(
                        action.placement, await self._attempt(action.placement)
                    )
                if action.record or action.run_id is None:
                    return action.record
                await self._wait(action)
        finally:
            self._over = True

    async def _attempt(self, placement: Placement) -> Outcome:
        async def on_host(step: steps.ActivityDef) -> Any:
            self._display.step(placement.attempt.number, step.summary)
            return await steps.on_host(step, placement)

        outcome = None
        try:
            await on_host(steps.PROVISION)
            await on_host(steps.SYNC_IN)
            await on_host(steps.ISSUE_TOKEN)
            execution: Execution = await on_host(steps.EXECUTE)
            outcome, self._display.tail = execution.outcome, execution.tail
            if execution.has_files:
                await on_host(steps.SYNC_OUT)
        except ActivityError as error:
            # If the job had failed anyway, that is what its owner needs to know.
            if outcome is None or outcome.status is Status.SUCCEEDED:
                outcome = steps.outcome_of(error)
            if steps.host_is_dead(error):
                return outcome
        with suppress(ActivityError):  # The reaper removes what this leaves.
            await on_host(steps.DESTROY)
        return outcome

    async def _settle(self, placement: Placement, outcome: Outcome) -> NextAction:
        while True:
            action = await self._decide(steps.SETTLE, Settlement(placement.attempt, outcome))
            if action.record or action.sleep_seconds is not None:
                return action
            await self._wait(action)

    async def _decide(self, step: steps.ActivityDef, argument: Request | Settlement) -> NextAction:
        self._woken = False
        action: NextAction = await steps.anywhere(step, argument)
        self._run_id = action.run_id
        if action.pipeline:
            set_attributes({PIPELINE_ATTRIBUTE: action.pipeline})
        self._display.next_action(action)
        return action

    async def _wait(self, action: NextAction) -> None:
        timeout = None if action.sleep_seconds is None else max(action.sleep_seconds, 0.01)
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._woken, timeout=timeout)

    async def _control(self, verb: str, argument: Any = None) -> Any:
        await workflow.wait_condition(lambda: self._run_id is not None or self._over)
        if self._run_id is None:
            raise ApplicationError("This workflow has no run to control.", non_retryable=True)
        return await steps.anywhere(steps.CONTROL, ControlCommand(self._run_id, verb, argument))

    @workflow.signal(name=WAKE, description="Sent by Midwatch when the run's row has changed.")
    def wake(self, _ignored: Any = None) -> None:
        self._woken = True

    @workflow.update(description="Freeze the sandbox. No input.")
    async def pause(self, _ignored: Any = None) -> Any:
        return await self._control("pause")

    @workflow.update(description="Let a paused run go on. No input.")
    async def resume(self, _ignored: Any = None) -> Any:
        return await self._control("resume")

    @workflow.update(
        description='Narrow the run: {"deny": [HOST], "revoke": [SECRET], "budget": "1"}'
    )
    async def restrict(self, typed: Any = None) -> Any:
        return await self._control("restrict", typed)

    @workflow.update(description='Decide a gate: {"decision": "allow" or "deny", "gate": ID}')
    async def decide(self, typed: Any = None) -> Any:
        return await self._control("decide", typed)
