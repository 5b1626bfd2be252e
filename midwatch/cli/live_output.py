"""Showing a live run to the person who started it."""

import codecs
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TextIO

from midwatch.cli.framework import Invocation, local_time, say
from midwatch.model.errors import MidwatchError
from midwatch.model.runs.run import WANTS, Status, Trigger
from midwatch.model.units import format_time

# Control characters other than tab, newline, return, backspace and colours. They can retitle a
# window, write to the clipboard, or overwrite Midwatch's own messages.
_UNSAFE_CONTROLS = re.compile(
    r"\x1b(?!\[[0-9;]*[mK])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]"
)
_CSI = "\x1b["
_POLL_SECONDS = 2


class Terminal:
    """Writes a job's output: unchanged to a file or pipe, and with controls escaped to a TTY."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, data: bytes) -> None:
        if self._stream.isatty():
            text = _UNSAFE_CONTROLS.sub(
                lambda match: ascii(match[0])[1:-1], self._decoder.decode(data)
            )
            self._stream.write(text + "\x1b[m" * (_CSI in text))
        else:
            self._stream.buffer.write(data)
        self._stream.flush()


@contextmanager
def reporting_waits(cli: Invocation, run: str, *, at_gates: bool = True) -> Iterator[None]:
    """Say why nothing is being printed, whenever the run is held up."""
    done = threading.Event()

    def report() -> None:
        reported: list[str] = []
        while not done.wait(_POLL_SECONDS):
            with suppress(MidwatchError):
                reasons = _wait_reasons(cli, run, at_gates)
                for reason in reasons:
                    if reason not in reported:
                        say(reason)
                reported = reasons

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join(_POLL_SECONDS)


def _wait_reasons(cli: Invocation, run: str, at_gates: bool) -> list[str]:
    record = cli.client.runs.get(run)
    if record["status"] == Status.WAITING and at_gates:
        return [
            f"Run {run} wants to {WANTS[gate['kind']]}: {gate['detail']}\n"
            f"Decide with `midwatch gates allow {gate['id']}` or "
            f"`midwatch gates deny {gate['id']}`."
            for gate in cli.client.gates.list()
            if gate["run"] == run
        ]
    if record["status"] == Status.PAUSED:
        return [f"Run {run} is paused; `midwatch resume {run}` resumes it."]
    if record["status"] != Status.QUEUED:
        return []
    environment = record["trigger"] != Trigger.TRY and cli.client.dependencies.get(record["task"])
    if environment and environment["declared"] and not environment["digest"]:
        return [f"Run {run} waits for its dependencies: `midwatch deps {record['task']}`."]
    if record["attempts"]:
        return [f"Attempt {record['attempts']} of run {run} failed; another follows."]
    is_early = (record["scheduled_for"] or "") > format_time(datetime.now(UTC))
    due = is_early and local_time(record["scheduled_for"])
    return [f"Run {run} waits for " + (f"its time, {due}." if due else "a free slot.")]
