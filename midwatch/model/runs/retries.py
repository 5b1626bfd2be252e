"""Whether a run that did not succeed gets another attempt, and which attempts are billed."""

from collections.abc import Sequence
from datetime import timedelta

from midwatch.model.runs.run import CausedByJob, Outcome, Reason

JOB_FAULTS = frozenset(
    {
        Reason.EXIT_CODE,
        Reason.TIMEOUT,
        Reason.OUT_OF_MEMORY,
        Reason.DISK_LIMIT,
        Reason.EXPECTATION,
        Reason.GAVE_UP,
        Reason.MAX_TURNS,
    }
)
PLATFORM_FAULTS = frozenset({Reason.SANDBOX_LOST, Reason.PLATFORM})

_PLATFORM_DELAYS = tuple(timedelta(seconds=seconds) for seconds in (1, 5, 30, 120, 600))
_FIRST_JOB_DELAY = timedelta(seconds=5)
_MAX_JOB_DELAY = timedelta(minutes=10)


def retry_delay(
    outcomes: Sequence[Outcome], *, retries: int, at_most_once: bool, job_started: bool
) -> timedelta | None:
    """How long to wait before the next attempt, or None if the last of `outcomes` stands.

    The job's faults and the platform's are counted separately, so ours use none of its retries.
    """
    if outcomes[-1].reason in PLATFORM_FAULTS and at_most_once and job_started:
        return None
    if _is_job_fault(outcomes[-1]):
        used = sum(map(_is_job_fault, outcomes)) - 1
        return min(_FIRST_JOB_DELAY * (1 << used), _MAX_JOB_DELAY) if used < retries else None
    if _is_platform_fault(outcomes[-1]):
        used = sum(map(_is_platform_fault, outcomes)) - 1
        return _PLATFORM_DELAYS[used] if used < len(_PLATFORM_DELAYS) else None
    return None


def is_billable(outcome: Outcome) -> bool:
    return not _is_platform_fault(outcome)


def _is_job_fault(outcome: Outcome) -> bool:
    return outcome.reason in JOB_FAULTS or isinstance(outcome, CausedByJob)


def _is_platform_fault(outcome: Outcome) -> bool:
    return outcome.reason in PLATFORM_FAULTS and not isinstance(outcome, CausedByJob)
