"""Showing a live run to the person who started it."""

import codecs
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from midwatch.cli.plumbing import Invocation, local_time, say
from midwatch.model.errors import MidwatchError
from midwatch.model.runs.run import WANTS, Status

# All controls but tab, newline, return, backspace and colours. The rest can retitle a window,
# write to the clipboard, or paint over what Midwatch itself has said.
_DRIVING = re.compile(r"\x1b(?!\[[0-9;]*[mK])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")
_STYLED = "\x1b["
_LOOK_SECONDS = 2


class Terminal:
    """A job's output: byte for byte into a file or a pipe, and made harmless for a screen."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, data: bytes) -> None:
        if self._stream.isatty():
            text = _DRIVING.sub(lambda match: ascii(match[0])[1:-1], self._decoder.decode(data))
            self._stream.write(text + "\x1b[m" * (_STYLED in text))
        else:
            self._stream.buffer.write(data)
        self._stream.flush()


@contextmanager
def narrating(cli: Invocation, run: str) -> Iterator[None]:
    """Say why nothing is being printed, whenever the run is held up."""
    over = threading.Event()

    def narrate() -> None:
        said: list[str] = []
        while not over.wait(_LOOK_SECONDS):
            with suppress(MidwatchError):
                reasons = _hold_ups(cli, run)
                for reason in reasons:
                    if reason not in said:
                        say(reason)
                said = reasons

    narrator = threading.Thread(target=narrate, daemon=True)
    narrator.start()
    try:
        yield
    finally:
        over.set()
        narrator.join(_LOOK_SECONDS)


def _hold_ups(cli: Invocation, run: str) -> list[str]:
    record = cli.client.runs.get(run)
    if record["status"] == Status.WAITING:
        return [
            f"Run {run} wants to {WANTS[gate['kind']]}: {gate['detail']}\n"
            f"Decide with `midwatch gates allow {gate['id']}` or "
            f"`midwatch gates deny {gate['id']}`."
            for gate in cli.client.gates.list()
            if gate["run"] == run
        ]
    if record["status"] == Status.PAUSED:
        return [f"Run {run} is paused; `midwatch resume {run}` lets it go on."]
    if record["status"] != Status.QUEUED:
        return []
    if record["attempts"]:
        return [f"Attempt {record['attempts']} of run {run} failed; another follows."]
    due = local_time(record["scheduled_for"])
    return [f"Run {run} waits for " + (f"its time, {due}." if due else "a free slot.")]
