"""`BuildEnvironment`: installs declared dependencies in a sandbox, and stores the result."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

with workflow.unsafe.imports_passed_through():
    from midwatch.model.dependencies.activity_io import (
        WORKFLOW,
        BuildAttempt,
        BuildResult,
        Conclusion,
    )
    from midwatch.model.runs.temporal_names import host_queue

_ATTEMPTS = 3
_UNTIL_IT_WORKS = RetryPolicy(timedelta(seconds=0.5), maximum_interval=timedelta(seconds=3))


@workflow.defn(name=WORKFLOW)
class BuildEnvironment:
    # The input is untyped: one that failed to decode would stall the workflow, not fail it.
    @workflow.run
    async def run(self, typed: Any = None) -> str | None:
        build_id, fault = str(typed), None
        for earlier in range(_ATTEMPTS):
            if earlier:
                await workflow.sleep(5 * earlier)
            try:
                await self._attempt(build_id)
                break
            except ActivityError as error:
                if is_cancelled_exception(error):
                    raise
                fault = "its host stopped responding."
                if isinstance(error.cause, ApplicationError):
                    fault = error.cause.message
        result: BuildResult = await workflow.execute_activity(
            "conclude_build",
            Conclusion(build_id, fault),
            result_type=BuildResult,
            summary="Read or record how it ended",
            start_to_close_timeout=timedelta(minutes=2),
            heartbeat_timeout=timedelta(seconds=6),
            retry_policy=_UNTIL_IT_WORKS,
        )
        if result.failure:
            raise ApplicationError(result.failure, type="dependencies", non_retryable=True)
        return result.digest

    async def _attempt(self, build_id: str) -> None:
        attempt: BuildAttempt | None = await workflow.execute_activity(
            "place_build",
            build_id,
            result_type=BuildAttempt | None,  # type: ignore[arg-type]
            summary="Check approval, and wait for a host",
            start_to_close_timeout=timedelta(minutes=2),
            heartbeat_timeout=timedelta(seconds=6),
            retry_policy=_UNTIL_IT_WORKS,
        )
        if attempt:
            await workflow.execute_activity(
                "install",
                attempt,
                task_queue=host_queue(attempt.host_id),
                summary="Run the installers in a gVisor sandbox; the heartbeat shows their output",
                schedule_to_start_timeout=timedelta(seconds=attempt.grace_seconds),
                start_to_close_timeout=timedelta(hours=2),  # The host has a shorter limit.
                heartbeat_timeout=timedelta(seconds=20),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
