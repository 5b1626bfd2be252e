"""A run's transcript: its entries, and which messages of a request are not in it yet."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NotRequired

from typing_extensions import TypedDict

from midwatch.model.llm.calls import parse
from midwatch.model.llm.conversation import Message, Role, as_json
from midwatch.model.units import KiB, MiB, pluralize

MAX_SIZE = 32 * MiB  # For one run, with all its attempts.
MAX_TEXT = 64 * KiB  # Characters of one message. A longer one keeps its start and its end.

_MAX_DEPTH = 32


class TranscriptEntry(TypedDict):
    role: Role
    text: str
    tool: str | None  # An assistant's entry with one is a call; a `tool` entry is its result.
    input: Any  # The arguments of a call.
    time: str
    attempt: int
    turn: int  # The entries of one model call share it. Parallel calls can interleave.
    # Only the last entry of a reply has these.
    model: NotRequired[str]
    input_tokens: NotRequired[int]
    output_tokens: NotRequired[int]
    cost_usd: NotRequired[str]


class TranscriptPage(TypedDict):
    """Like a page of a log, it is limited in bytes and not in entries."""

    entries: list[TranscriptEntry]
    end: int  # The offset to ask for next.
    more: bool  # More is stored already.
    finished: bool  # Nothing follows this page, now or later.


class History:
    """The messages that an attempt has recorded, so that each is recorded once.

    It counts each message's occurrences and ignores their order, because agents edit earlier
    messages, drop them, and run several conversations at once.
    """

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._tools: dict[str, str] = {}

    def unseen(self, prompt: Iterable[Message], *, continues_stored: bool) -> list[Message]:
        found, counts = [], Counter[str]()
        for message in prompt:
            counts[key := key_of(message)] += 1
            is_new_input = continues_stored and message.role != "system"
            if is_new_input or counts[key] > self._counts[key]:
                found.append(message)
        return found

    def add(self, key: str, call_id: str, tool: str | None) -> None:
        self._counts[key] += 1
        if call_id and tool:
            self._tools[call_id] = tool

    def tool_of(self, message: Message) -> str | None:
        return message.tool or self._tools.get(message.call_id)


def key_of(message: Message) -> str:
    """Equal for a reply's message and its echo. Agents rewrite a call's input, but keep its id."""
    is_call_with_id = message.role == "assistant" and message.tool and message.call_id
    arguments = "" if is_call_with_id else as_json(message.input, sort_keys=True)
    content = message.text.strip() or arguments
    text = f"{message.role}\0{message.call_id or message.tool}\0{content}"
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def stored_text(text: str, redact: Callable[[str], str]) -> str:
    """Redacted before it is cut, so that no part of a secret is left at a cut."""
    text = redact(text.encode(errors="replace").decode())
    if (excess := len(text) - MAX_TEXT) <= 0:
        return text
    half, left_out = MAX_TEXT // 2, pluralize(excess, "character is", "characters are")
    return f"{text[:half]}\n[{left_out} left out]\n{text[-half:]}"


def stored_input(value: Any, redact: Callable[[str], str]) -> Any:
    """A call's arguments as an object, or as text if they are too long or are not plain JSON."""
    if value is None:
        return None
    text = stored_text(value if isinstance(value, str) else as_json(value), redact)
    parsed = parse(text.encode())
    try:
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    return text if parsed is None or _is_too_deep(parsed) else parsed


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    return bool(level)
