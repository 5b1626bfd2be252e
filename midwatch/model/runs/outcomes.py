"""The outcome for each way that a job can end, and the part of its output that Temporal gets."""

import re
from collections.abc import Sequence
from datetime import timedelta

from midwatch.model.runs.run import CausedByJob, Outcome, Reason, Status
from midwatch.model.text.escape import visible
from midwatch.model.units import KiB, MiB, format_duration, format_size, rounded_size

_TAIL_BYTES = 1 * KiB
_TAIL_LINES = 15
_JWT = re.compile(r"eyJ[\w-]*(\.[\w-]*){0,2}", re.ASCII)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_HINTS = {126: "a command could not be run", 127: "a command was not found"}
_DISK_FULL = "The host's disk was full"
# With this much on a full disk, the job is at fault: the first time, and when it happens again.
_LARGE, _LARGE_AGAIN = 512 * MiB, 64 * MiB


def exited(code: int, denied_gate: str | None = None, *, unanswered: bool = False) -> Outcome:
    if code == 0:
        return Outcome(Status.SUCCEEDED, exit_code=0)
    if denied_gate:
        why = "this step was not allowed in time" if unanswered else "it was denied this step"
        message = f"The job exited with {code} after {why}: {denied_gate[:300]}"
        return Outcome(Status.FAILED, Reason.GATE_DENIED, message, code)
    hint = f" ({_HINTS[code]})" if code in _HINTS else ""
    message = f"The job exited with {code}{hint}; its log may say why."
    return Outcome(Status.FAILED, Reason.EXIT_CODE, message, code)


def over_budget(code: int, refusal: str) -> Outcome:
    """The job failed after a spending limit had refused one of its model calls."""
    return Outcome(Status.FAILED, Reason.BUDGET, refusal, code)


def timed_out(timeout: timedelta) -> Outcome:
    message = (
        f"The job was stopped at its `timeout` of {format_duration(timeout)}; "
        "raise that if it needs longer."
    )
    return Outcome(Status.FAILED, Reason.TIMEOUT, message)


def out_of_memory(memory: int) -> Outcome:
    message = (
        f"The job used more than its `memory` of {format_size(memory)}; "
        "raise that if it needs more."
    )
    return Outcome(Status.FAILED, Reason.OUT_OF_MEMORY, message)


def out_of_disk(disk: int) -> Outcome:
    message = (
        f"The job's files passed the tier's `disk` of {format_size(disk)}; write less, or narrow "
        "what is synced in with `read`."
    )
    return Outcome(Status.FAILED, Reason.DISK_LIMIT, message)


def host_disk_full(size: int, earlier: Sequence[Outcome]) -> Outcome:
    """A job that holds much of the disk, or fills it again, gets no free attempt for that."""
    message = (
        f"{_DISK_FULL}, with {rounded_size(size)} of this job's files on it; ask the operator to "
        "make room."
    )
    again = any((outcome.message or "").startswith(_DISK_FULL) for outcome in earlier)
    kind = CausedByJob if size >= (_LARGE_AGAIN if again else _LARGE) else Outcome
    return kind(Status.FAILED, Reason.PLATFORM, message)


def host_out_of_memory() -> Outcome:
    message = "The host ran out of memory; ask the operator to lower `host_memory`."
    return Outcome(Status.FAILED, Reason.PLATFORM, message)


def host_overloaded(load: str) -> Outcome:
    message = (
        f"The host was overloaded ({load}), and the sandbox stopped responding; ask the operator "
        "to lower `host_slots`."
    )
    return Outcome(Status.FAILED, Reason.PLATFORM, message)


def last_lines(output: bytes) -> str:
    """Short and without tokens, because workflow histories are not encrypted."""
    text = _JWT.sub("[token]", _COLOUR.sub("", output[-16 * KiB :].decode(errors="replace")))
    lines = (
        visible(text.replace("\r\n", "\n").replace("\r", "\n"), keep="\n\t").rstrip().split("\n")
    )
    return "\n".join(lines[-_TAIL_LINES:]).encode()[-_TAIL_BYTES:].decode(errors="ignore")
