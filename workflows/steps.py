"""The steps of a run as Temporal knows them: name, summary, timeout and retry policy."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType

from midwatch.model.errors import SandboxLost
from midwatch.model.runs.activity_io import Execution, NextAction, Placement, fault
from midwatch.model.runs.run import Outcome
from midwatch.model.runs.temporal_names import host_queue

_HEARTBEAT_TIMEOUT = timedelta(seconds=6)  # How long a step of a killed worker waits for the next.
_UNLIMITED = 0


@dataclass(frozen=True)
class ActivityDef:
    name: str
    summary: str
    timeout: timedelta
    tries: int  # Up to ten seconds apart, so 12 outlast a restart of any service.
    result: type | None = None


_MINUTE, _HOUR = timedelta(minutes=1), timedelta(hours=1)

ADMIT = ActivityDef(
    "admit",
    "Check approval and quota, and ask for a slot",
    2 * _MINUTE,
    _UNLIMITED,
    NextAction,
)
PROVISION = ActivityDef("provision", "Take a fresh gVisor sandbox", 5 * _MINUTE, 12)
SYNC_IN = ActivityDef("sync_in", "Copy the skill and the workspace in", 2 * _HOUR, 12)
ISSUE_TOKEN = ActivityDef("issue_token", "Give the sandbox its short-lived token", 2 * _MINUTE, 12)
# The host enforces the job's own timeout. When this one passes, the next try reattaches.
EXECUTE = ActivityDef(
    "execute", "Run the job; the heartbeat shows its output", 168 * _HOUR, 100, Execution
)
# Giving up here throws finished work away, so it waits longer for storage.
SYNC_OUT = ActivityDef("sync_out", "Check and store the job's changes", 2 * _HOUR, 100)
DESTROY = ActivityDef("destroy", "Revoke the token and remove the sandbox", 2 * _MINUTE, 6)
SETTLE = ActivityDef(
    "settle",
    "Commit version, record and bill, and free the slot",
    _HOUR,
    _UNLIMITED,
    NextAction,
)
CONTROL = ActivityDef("control", "Pass on a cancellation or an update", _MINUTE, _UNLIMITED)


async def anywhere(step: ActivityDef, argument: object) -> Any:
    """Run a step on any worker. If it fails for good, the workflow fails with the same message."""
    try:
        return await _execute(step, argument)
    except ActivityError as error:
        if isinstance(cause := error.cause, ApplicationError):
            raise ApplicationError(cause.message, type=cause.type, non_retryable=True) from None
        raise


async def on_host(step: ActivityDef, placement: Placement) -> Any:
    return await _execute(
        step,
        placement.attempt,
        task_queue=host_queue(placement.host_id),
        schedule_to_start_timeout=timedelta(seconds=placement.grace_seconds),
    )


def host_is_dead(error: ActivityError) -> bool:
    cause = error.cause
    return isinstance(cause, TimeoutError) and cause.type is TimeoutType.SCHEDULE_TO_START


def outcome_of(error: ActivityError) -> Outcome:
    if host_is_dead(error):
        return fault(
            error.activity_type, SandboxLost.code, "The sandbox's host stopped responding."
        )
    if isinstance(error.cause, ApplicationError):
        return fault(error.activity_type, error.cause.type, error.cause.message)
    return fault(error.activity_type, None, "it timed out.")


async def _execute(step: ActivityDef, argument: object, **options: Any) -> Any:
    return await workflow.execute_activity(
        step.name,
        argument,
        result_type=step.result,
        summary=step.summary,
        start_to_close_timeout=step.timeout,
        heartbeat_timeout=_HEARTBEAT_TIMEOUT,
        retry_policy=RetryPolicy(
            initial_interval=timedelta(seconds=0.5),
            maximum_interval=timedelta(seconds=10),
            maximum_attempts=step.tries,
        ),
        **options,
    )
