"""The text of notifications, and the rules for coalescing and retrying them."""

import re
from collections.abc import Sequence
from datetime import timedelta

from typing_extensions import TypedDict

from midwatch.model.text.escape import visible
from midwatch.model.units import pluralize

COALESCE_WINDOW = timedelta(hours=1)  # A channel gets repeats at most this often.
MAX_RETRY_AGE = timedelta(days=3)

# The kinds of notification that are about Midwatch itself.
OUTAGE, OUTAGE_OVER = ALERT_KINDS = ("outage", "outage_over")
RESULT = "result"  # The kind that `deliver` sends.

TAIL_BYTES = 4096
_TAIL_LINES = 10
_LINE_LENGTH = 200
_FIRST_RETRY_DELAY = timedelta(seconds=5)
_MAX_RETRY_DELAY = timedelta(minutes=15)
# Markup that chats interpret: @everyone, <!channel>, <https://link|label> and [label](link).
_CHAT_MARKUP = re.compile(r"(?<![\w/])@(?=\w)|<(?=\S)|\](?=[(\[:])")

Text = tuple[str, str]  # A title and a body.


class ChannelInfo(TypedDict):
    name: str
    service: str
    delivered_at: str | None
    error: str | None  # Why the latest delivery failed, if it did.
    waiting: int  # Notifications that are held back as repeats, or are to be retried.


def retry_delay(tries: int) -> timedelta:
    return min(_FIRST_RETRY_DELAY * (1 << min(tries - 1, 16)), _MAX_RETRY_DELAY)


def failed_text(task: str, reason: str | None, message: str | None, attempts: int) -> Text:
    tries = f", after {attempts} attempts" if attempts > 1 else ""
    return f"{task} failed", f"Reason: {reason}{tries}. {message or ''}".strip()


def refused_text(task: str, reason: str | None, message: str | None) -> Text:
    return f"{task} was refused", f"It did not run. Reason: {reason}. {message or ''}".strip()


def recovered_text(task: str, failures: int) -> Text:
    return (
        f"{task} recovered",
        f"It succeeded again, after {pluralize(failures, 'run')} that did not.",
    )


def denied_text(task: str, requests: int) -> Text:
    return (
        f"{task} had {pluralize(requests, 'request')} denied",
        "The gateway refused what the task's rules do not allow.",
    )


def overlap_text(task: str, blocker_id: str) -> Text:
    return (
        f"{task} was skipped",
        f"Its run {blocker_id} was not over yet. Cancel that run if it is stuck, or change the "
        "task's `timeout`, `schedule` or `overlap`.",
    )


def missed_text(task: str, times: Sequence[str]) -> Text:
    when = times[0] if len(times) == 1 else f"from {times[0]} to {times[-1]}"
    return (
        f"{task} missed {pluralize(len(times), 'due time')}",
        f"Midwatch was not able to start it when it was due, {when}.",
    )


def missed_run_message(time: str) -> str:
    return (
        f"Midwatch could not start the run due {time}, and makes up only for the latest due time, "
        "within `catch_up`; start it with `midwatch run` if it is still wanted."
    )


def last_lines(output: bytes) -> list[str]:
    """The end of a job's output, short enough for any channel, with control characters escaped."""
    lines = output.decode(errors="replace").replace("\r\n", "\n").split("\n")
    # A progress bar redraws its line; keep the last version, as a terminal would.
    drawn = [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]
    shown = [visible(line.expandtabs(4)) for line in drawn[-_TAIL_LINES:]]
    return [line if len(line) <= _LINE_LENGTH else f"{line[:_LINE_LENGTH]}..." for line in shown]


def fitted(body: str, footer: str, limit: int) -> str:
    """Both in about `limit` bytes. Only whole lines of the footer are kept, and at least one."""
    lines = footer.split("\n")
    while len(lines) > 1 and len("\n".join(lines).encode()) > limit // 2:
        lines.pop()
    footer, cut = "\n".join(lines), "... The rest is at the link."
    room = limit - len(footer.encode()) - 2
    if len(body.encode()) > room:
        body = body.encode()[: max(0, room - len(cut))].decode(errors="ignore") + cut
    return f"{body}\n\n{footer}".strip()


def escape_chat_markup(text: str) -> str:
    """Insert zero-width spaces, so that a chat service finds no mention and no labelled link."""
    return _CHAT_MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)
