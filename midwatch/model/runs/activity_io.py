"""What passes between `RunTask` and its activities.

These types are in histories that later releases must replay: add fields only with defaults.
"""

from dataclasses import dataclass, field
from typing import Any

from midwatch.model.runs.run import Attempt, Outcome, Reason, Status


@dataclass(frozen=True)
class Request:
    """The input of `admit`."""

    tenant: str
    task: str
    params: dict[str, str] = field(default_factory=dict)
    queued_at: str | None = None  # When the workflow started.
    alarm_time: str | None = None  # Set if the task's Temporal Schedule started the workflow.
    run_id: str | None = None  # Set when the workflow asks again.
    for_time: str | None = None  # The input's `for`.


@dataclass(frozen=True)
class Placement:
    attempt: Attempt
    host_id: str
    grace_seconds: float  # How long the host may be unresponsive before it counts as dead.


@dataclass(frozen=True)
class NextAction:
    """What `admit` or `settle` tells the workflow to do next. With nothing else set: wait."""

    run_id: str | None  # None if a schedule fired at a time that is not due: there is no run.
    summary: str
    placement: Placement | None = None
    sleep_seconds: float | None = None
    record: dict[str, Any] | None = None
    pipeline: str | None = None  # Set only if Temporal has the search attribute for it.


@dataclass(frozen=True)
class Execution:
    """The result of `execute`."""

    outcome: Outcome
    has_files: bool  # False if the job never started, or left no sandbox worth reading.
    tail: str = ""


@dataclass(frozen=True)
class Settlement:
    """The input of `settle`."""

    attempt: Attempt
    outcome: Outcome


@dataclass(frozen=True)
class ControlCommand:
    """A cancellation or an update that reached the workflow, to be written to the run's row."""

    run_id: str
    verb: str
    argument: Any = None


def fault(step: str, code: str | None, message: str) -> Outcome:
    """The outcome of an attempt in which a step raised the error with this code."""
    reasons = {
        "sandbox_lost": Reason.SANDBOX_LOST,
        "damaged": Reason.STORAGE,
        "over_limit": Reason.STORAGE,
    }
    reason = reasons.get(code or "", Reason.PLATFORM)
    text = f"The step {step} failed: {message}" if reason is Reason.PLATFORM else message
    return Outcome(Status.FAILED, reason, text)
