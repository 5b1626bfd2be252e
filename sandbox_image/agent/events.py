"""Buffers the job's events until the host acknowledges them, so a new worker can replay them."""

import os
import threading
from collections import deque

from midwatch.sandbox_image.protocol import (
    CHUNK,
    MAX_ASKS,
    WINDOW,
    Answer,
    Ask,
    Busy,
    Exited,
    Message,
    Output,
    Usage,
)
from midwatch.sandbox_image.wire import Channel

_KEEPALIVE_INTERVAL = 0.5
_MAX_PIECES = 50_000  # Each piece has a memory overhead, however short it is.


class Events:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pieces: deque[tuple[int, int, bytearray]] = deque()  # Offset, stream and data.
        self._acknowledged = 0
        self._end = 0
        self._asks: dict[int, Ask] = {}
        self._answers: dict[int, Answer] = {}
        self._asked = 0
        self._code: int | None = None

    def write(self, stream: int, data: bytes) -> None:
        """Append output. Blocks while the host lags, which in turn blocks the job's writes."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._end - self._acknowledged < WINDOW and len(self._pieces) < _MAX_PIECES
            )
            last = self._pieces[-1] if self._pieces else None
            if last and last[1] == stream and len(last[2]) + len(data) <= CHUNK:
                last[2].extend(data)
            else:
                self._pieces.append((self._end, stream, bytearray(data)))
            self._end += len(data)
            self._changed.notify_all()

    def acknowledge(self, offset: int) -> None:
        with self._changed:
            self._acknowledged = max(self._acknowledged, min(offset, self._end))
            pieces = self._pieces
            while pieces and pieces[0][0] + len(pieces[0][2]) <= self._acknowledged:
                pieces.popleft()
            self._changed.notify_all()

    def ask(self, kind: str, detail: str, patterns: list[str]) -> Answer:
        with self._changed:
            if self._asked == MAX_ASKS:
                return Answer(0, False, f"A job may trigger a gate at most {MAX_ASKS} times.")
            number = self._asked = self._asked + 1
            self._asks[number] = Ask(number, kind, detail, patterns)
            self._changed.notify_all()
            self._changed.wait_for(lambda: number in self._answers)
            return self._answers.pop(number)

    def answer(self, answer: Answer) -> None:
        with self._changed:
            if self._asks.pop(answer.id, None):
                self._answers[answer.id] = answer
                self._changed.notify_all()

    def exit(self, code: int) -> None:
        with self._changed:
            self._code = code
            self._changed.notify_all()

    def follow(self, channel: Channel, offset: int) -> None:
        if not self._acknowledged <= offset <= self._end:
            raise ValueError(f"it does not hold the output at offset {offset}")
        asked, disk = 0, 0
        while True:
            with self._changed:
                if offset == self._end and asked == self._asked and self._code is None:
                    self._changed.wait(_KEEPALIVE_INTERVAL)
                messages: list[Message] = [*self._since(offset)]
                if (code := self._code) is None:
                    messages += [ask for ask in self._asks.values() if ask.id > asked]
                offset, asked = self._end, self._asked
            if disk != (disk := _disk_used()):
                messages.append(Usage(disk))
            # Send a keepalive when idle, or a lost connection to the host would go unnoticed.
            for message in messages or [Busy()]:
                channel.queue(message)
            if code is not None:
                channel.send(Exited(code))
                return
            channel.flush()

    def _since(self, offset: int) -> list[Output]:
        found = []
        for start, stream, data in reversed(self._pieces):
            if start + len(data) <= offset:
                break
            found.append(Output(stream, bytes(data[max(0, offset - start) :])))
        return found[::-1]


def _disk_used() -> int:
    root = os.statvfs("/")
    return (root.f_blocks - root.f_bfree) * root.f_frsize
