"""Gathers an attempt's transcript in memory, to be stored in batches."""

import json
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime

from midwatch.model.llm import conversation
from midwatch.model.llm.calls import Document
from midwatch.model.llm.conversation import Message, ReplyReader
from midwatch.model.llm.prices import Spend
from midwatch.model.llm.providers import Dialect
from midwatch.model.llm.transcript import (
    History,
    TranscriptEntry,
    key_of,
    stored_input,
    stored_text,
)
from midwatch.model.units import format_money, format_time


@dataclass
class Turn:
    """One model call."""

    number: int
    reply: ReplyReader
    repeated: Message | None = None  # The last message of a prompt that had nothing new.


class TranscriptRecorder:
    """Its methods block, and may be called from any thread."""

    def __init__(
        self, attempt: int, room: int, redact: Callable[[str], str], now: Callable[[], datetime]
    ) -> None:
        """`room` is how many more bytes the run's transcript may have."""
        self.is_full = False
        self._attempt, self._room, self._redact, self._now = attempt, room, redact, now
        self._history = History()
        self._lines: list[bytes] = []
        self._turns, self._last_key = 0, ""
        self._lock = threading.Lock()  # Held while messages are compared and added.
        self._taking = threading.Lock()

    def resume(self, lines: Iterable[bytes]) -> None:
        """Resume from the entries that an earlier worker stored for this attempt."""
        for stored in map(json.loads, lines):
            entry = stored["entry"]
            self._history.add(stored["key"], stored["call_id"], entry["tool"])
            self._turns, self._last_key = max(self._turns, entry["turn"]), stored["key"]

    def take(self) -> bytes:
        """The entries since the last time, one JSON document a line."""
        with self._taking:
            lines, self._lines = self._lines, []
        return b"".join(lines)

    def begin(self, dialect: Dialect, request: Document) -> Turn | None:
        """Record what is new in a request."""
        if self.is_full or dialect not in conversation.DIALECTS:
            return None
        prompt = conversation.prompt_of(dialect, request)
        continues_stored = conversation.continues_stored(dialect, request)
        with self._lock:
            self._turns += 1
            turn = Turn(self._turns, ReplyReader(dialect))
            new = self._history.unseen(prompt, continues_stored=continues_stored)
            if prompt and not new:
                turn.repeated = prompt[-1]
            for message in new:
                self._add(turn, message)
        return turn

    def unasked(self, dialect: Dialect) -> Turn:
        """A reply that has no request of its own. This does not block."""
        return Turn(self._turns, ReplyReader(dialect))

    def end(self, turn: Turn, model: str, spend: Spend) -> None:
        """Record the reply, and what the call cost."""
        messages = turn.reply.messages()
        if not (messages or spend.input_tokens or spend.output_tokens):
            return
        *earlier, last = messages or [Message("assistant")]
        with self._lock:
            # A question that is asked again is recorded again. A retry after an error is not.
            if turn.repeated and key_of(turn.repeated) != self._last_key:
                self._add(turn, turn.repeated, counts=False)
            for message in earlier:
                self._add(turn, message)
            self._add(turn, last, cost=(model, spend))

    def _add(
        self,
        turn: Turn,
        message: Message,
        *,
        cost: tuple[str, Spend] | None = None,
        counts: bool = True,
    ) -> None:
        if self.is_full:
            return
        tool = self._history.tool_of(message)
        entry: TranscriptEntry = {
            "role": message.role,
            "text": stored_text(message.text, self._redact),
            "tool": tool and stored_text(tool, self._redact),
            "input": stored_input(message.input, self._redact),
            "time": format_time(self._now()),
            "attempt": self._attempt,
            "turn": turn.number,
        }
        if cost:
            model, spend = cost
            entry["model"] = stored_text(model, self._redact)
            entry["input_tokens"], entry["output_tokens"] = spend.input_tokens, spend.output_tokens
            entry["cost_usd"] = format_money(spend.cost)
        self._last_key = key_of(message)
        key, call_id = self._last_key if counts else "", stored_text(message.call_id, self._redact)
        stored = {"entry": entry, "key": key, "call_id": call_id}
        line = json.dumps(stored, ensure_ascii=False).encode() + b"\n"
        if len(line) > self._room:
            self.is_full = True
            return
        self._room -= len(line)
        self._history.add(key, message.call_id, tool)
        with self._taking:
            self._lines.append(line)
