"""What notices say, and when they are folded, tried again and given up."""

import re
from collections.abc import Sequence
from datetime import timedelta

from typing_extensions import TypedDict

from midwatch.model.text.escape import visible

FOLD = timedelta(hours=1)  # A channel hears of one and the same trouble at most this often.
GIVE_UP = timedelta(days=3)

TAIL_BYTES = 4096
_TAIL_LINES = 10
_LINE_LENGTH = 200
_FIRST_RETRY = timedelta(seconds=5)
_LONGEST_RETRY = timedelta(minutes=15)
# What chats act on: @everyone, <!channel>, <https://link|label> and [label](link).
_ACTIVE = re.compile(r"(?<![\w/])@(?=\w)|<(?=\S)|\](?=[(\[:])")

Wording = tuple[str, str]  # A title and a body.


class ChannelInfo(TypedDict):
    name: str
    service: str
    delivered_at: str | None
    error: str | None  # Why the latest delivery failed, if it did.
    waiting: int  # Notices that are held back as repeats, or are to be tried again.


def retry_delay(tries: int) -> timedelta:
    return min(_FIRST_RETRY * (1 << min(tries - 1, 16)), _LONGEST_RETRY)


def failed(task: str, reason: str | None, message: str | None, attempts: int) -> Wording:
    tries = f", after {attempts} attempts" if attempts > 1 else ""
    return f"{task} failed", f"Reason: {reason}{tries}. {message or ''}".strip()


def refused(task: str, reason: str | None, message: str | None) -> Wording:
    return f"{task} was refused", f"It did not run. Reason: {reason}. {message or ''}".strip()


def recovered(task: str, failures: int) -> Wording:
    return f"{task} recovered", f"It succeeded again, after {count(failures, 'run')} that did not."


def denied(task: str, requests: int) -> Wording:
    return (
        f"{task} had {count(requests, 'request')} denied",
        "The gateway refused what the task's rules do not allow.",
    )


def missed(task: str, times: Sequence[str]) -> Wording:
    when = times[0] if len(times) == 1 else f"from {times[0]} to {times[-1]}"
    return (
        f"{task} missed {count(len(times), 'due time')}",
        f"Midwatch was not able to start it when it was due, {when}.",
    )


def why_missed(time: str) -> str:
    return (
        f"Midwatch could not start the run due {time}, and makes up only for the latest due time, "
        "within `catch_up`; start it with `midwatch run` if it is still wanted."
    )


def last_lines(output: bytes) -> list[str]:
    """The end of a job's output, short enough for any channel, and with nothing unseen in it."""
    lines = output.decode(errors="replace").replace("\r\n", "\n").split("\n")
    # A progress bar redraws its line; what a terminal would show is the last drawing.
    drawn = [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]
    shown = [visible(line.expandtabs(4)) for line in drawn[-_TAIL_LINES:]]
    return [line if len(line) <= _LINE_LENGTH else f"{line[:_LINE_LENGTH]}..." for line in shown]


def inert(text: str) -> str:
    """The same text to the eye, in which a chat finds no mention and no disguised link."""
    return _ACTIVE.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
