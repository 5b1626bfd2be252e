"""What is said in a model request and in its reply, in one form for every dialect.

Jobs and servers can send any JSON, so nothing here relies on a value's type.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

from midwatch.model.llm.calls import Document, as_object, objects, parse
from midwatch.model.llm.providers import Dialect
from midwatch.model.units import MiB

Role = Literal["system", "user", "assistant", "tool"]

DIALECTS = frozenset(
    {Dialect.CHAT, Dialect.COMPLETION, Dialect.RESPONSES, Dialect.MESSAGES, Dialect.GEMINI}
)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_HIDDEN = frozenset({"thinking", "redacted_thinking", "reasoning"})
_MEDIA = ("inlineData", "inline_data", "fileData", "file_data")
_BILLING_HEADER = "x-anthropic-billing-header:"  # Claude Code puts a new one in each request.
_MAX_BILLING_HEADER = 300
_MAX_REPLY_SIZE = 8 * MiB
_MAX_REPLY_PARTS = 1000


class Message(NamedTuple):
    """A text, a tool call (an assistant's message with `tool`), or a tool's result."""

    role: Role
    text: str = ""
    tool: str | None = None
    input: Any = None
    call_id: str = ""  # Joins a result to its call.


def continues_stored(dialect: Dialect, request: Document) -> bool:
    """Whether the provider has the earlier turns, so that the request holds only what is new."""
    stored = request.get("previous_response_id") or request.get("conversation")
    return dialect == Dialect.RESPONSES and bool(stored)


def prompt_of(dialect: Dialect, request: Document) -> list[Message]:
    keys = ("system", "instructions", "systemInstruction", "system_instruction")
    found = [m for key in keys for m in _content("system", _parts_of(request.get(key)))]
    if dialect == Dialect.COMPLETION:
        found += _content("user", request.get("prompt"))
    elif dialect == Dialect.RESPONSES:
        given = request.get("input")
        found += _content("user", given) if isinstance(given, str) else _items(given)
    else:
        for message in objects(
            request.get("contents" if dialect == Dialect.GEMINI else "messages")
        ):
            found += _message(message)
    return [message for message in _joined(dialect, found) if not _is_billing_header(message)]


@dataclass
class _Streamed:
    """One part of a reply, as its first event gave it, and the pieces that followed."""

    start: Document
    pieces: list[str] = field(default_factory=list)


@dataclass
class ReplyReader:
    """Puts a reply together, from one document or from a stream of events."""

    dialect: Dialect
    _parts: dict[object, _Streamed] = field(default_factory=dict)
    _size: int = 0

    def feed(self, event: Document) -> None:
        if self.dialect == Dialect.MESSAGES:
            self._anthropic(event)
        elif self.dialect == Dialect.RESPONSES:
            self._responses(event)
        elif self.dialect == Dialect.GEMINI:
            self._gemini(event)
        else:
            self._chat(event)

    def messages(self) -> list[Message]:
        found: list[Message] = []
        for part in self._parts.values():
            whole, added = part.start, "".join(part.pieces)
            if added and ("name" in whole or "function" in whole):
                whole = whole | {"streamed_arguments": added}
            elif added:
                whole = {"type": "text", "text": _text(whole.get("text")) + added}
            is_item = self.dialect == Dialect.RESPONSES and whole.get("type") != "text"
            found += _items(whole) if is_item else _content("assistant", [whole])
        return _joined(self.dialect, found)

    def _start(self, key: object, start: Document) -> None:
        if key in self._parts or len(self._parts) < _MAX_REPLY_PARTS:
            self._parts[key] = _Streamed(start)

    def _add(self, key: object, piece: Any) -> None:
        if isinstance(piece, str) and piece and self._size < _MAX_REPLY_SIZE:
            if key not in self._parts:
                self._start(key, {})
            if part := self._parts.get(key):
                part.pieces.append(piece)
                self._size += len(piece)

    def _anthropic(self, event: Document) -> None:
        key, delta = str(event.get("index")), as_object(event.get("delta"))
        for index, block in enumerate(objects(event.get("content"))):
            self._start(index, block)
        if event.get("type") == "content_block_start":
            self._start(key, as_object(event.get("content_block")))
        elif event.get("type") == "content_block_delta":
            self._add(key, delta.get("text") or delta.get("partial_json") or delta.get("content"))

    def _responses(self, event: Document) -> None:
        kind, key = str(event.get("type")), str(event.get("output_index", 0))
        response = as_object(event.get("response")) or event
        if response.get("object") == "response.compaction":
            return  # It repeats the conversation.
        if items := objects(response.get("output")):
            self._parts.clear()
            for index, item in enumerate(items):
                self._start(str(index), item)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._start(key, as_object(event.get("item")))
        elif kind in ("response.output_text.delta", "response.function_call_arguments.delta"):
            self._add(key, event.get("delta"))

    def _gemini(self, event: Document) -> None:
        for candidate in objects(event.get("candidates"))[:1]:
            for part in objects(_parts_of(candidate.get("content"))):
                last = self._parts.get(len(self._parts) - 1)
                if part.keys() == {"text"} and last and last.start.keys() == {"text"}:
                    self._add(len(self._parts) - 1, part["text"])
                else:
                    self._start(len(self._parts), part)

    def _chat(self, event: Document) -> None:
        for choice in objects(event.get("choices")):
            number = str(choice.get("index"))
            said = as_object(choice.get("delta") or choice.get("message"))
            self._add(
                number, _text(said.get("content") or said.get("refusal") or choice.get("text"))
            )
            for position, call in enumerate(objects(said.get("tool_calls"))):
                key = (number, str(call.get("index", call.get("id", position))))
                if key not in self._parts:
                    self._start(key, call | {"type": "function"})
                function = as_object(call.get("function"))
                self._add(key, function.get("arguments"))


def _message(message: Document) -> Iterator[Message]:
    role = _ROLES.get(str(message.get("role")), "user")
    content = message.get("content", message.get("parts"))
    if role == "tool" and "parts" not in message:
        call_id, name = message.get("tool_call_id"), message.get("name")
        yield Message("tool", _text(content), _name(name) or None, None, _name(call_id))
    else:
        yield from _content(role, content)
        yield from map(_call, objects(message.get("tool_calls")))


def _items(items: Any) -> Iterator[Message]:
    """The items of the Responses API."""
    for item in objects(items):
        kind = str(item.get("type") or "message")
        if kind == "message":
            yield from _message(item)
        elif kind.endswith("_output"):
            result = _text(item.get("output", item.get("tools")))
            yield Message("tool", result, call_id=_name(item.get("call_id")))
        elif kind.endswith("_call"):
            yield (call := _call(item))
            if kind == "mcp_call" and item.get("output"):
                yield Message("tool", _text(item["output"]), call_id=call.call_id)


def _content(role: Role, content: Any) -> Iterator[Message]:
    for part in content if isinstance(content, list) else [content]:
        block = as_object(part)
        kind = str(block.get("type"))
        call = block.get("functionCall") or block.get("function_call")
        result = as_object(block.get("functionResponse") or block.get("function_response"))
        if kind in _HIDDEN or block.get("thought"):
            continue
        if call or kind.endswith("tool_use") or "function" in block:
            yield _call(as_object(call) or block)
        elif result:
            name, call_id = _name(result.get("name")), _name(result.get("id"))
            yield Message("tool", as_json(result.get("response")), name, None, call_id)
        elif kind.endswith("tool_result"):
            call_id = _name(block.get("tool_use_id"))
            yield Message("tool", _text(block.get("content")), call_id=call_id)
        elif (text := _text(part)).strip():
            yield Message(role, text)


def _call(call: Document) -> Message:
    named = as_object(call.get("function") or call.get("custom")) or call
    keys = ("arguments", "input", "args", "action", "operation", "code", "queries")
    given = call.get("streamed_arguments") or next((named[k] for k in keys if k in named), None)
    if isinstance(given, str) and (parsed := parse(given.encode(errors="replace"))) is not None:
        given = parsed
    name = _name(named.get("name")) or _name(call.get("type")).removesuffix("_call") or "?"
    if namespace := _name(call.get("namespace")):
        name = f"{namespace}.{name}"
    return Message("assistant", "", name, given, _name(call.get("call_id") or call.get("id")))


def _text(value: Any, *, nested: bool = False) -> str:
    """Text as it is, and a short label for anything else, such as an image."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and not nested:
        return "\n".join(filter(None, (_text(part, nested=True) for part in value)))
    block = as_object(value)
    for key in ("text", "refusal", "content"):
        if isinstance(text := block.get(key), str):
            return text
    kind = _name(block.get("type"))
    if any(word in kind for word in ("image", "audio", "file", "document", "video", "screenshot")):
        return f"[{kind.removeprefix('input_').removesuffix('_url')}]"
    if any(key in block for key in _MEDIA):
        return "[file]"
    hidden = ("encrypted_content", "thoughtSignature", "cache_control")
    shown = {key: item for key, item in block.items() if key not in hidden}
    return as_json(shown) if shown else ""


def _parts_of(content: Any) -> Any:
    return content.get("parts") if isinstance(content, dict) else content


def _joined(dialect: Dialect, messages: list[Message]) -> list[Message]:
    """Join an answer's texts, which a reply and the next request may split differently."""
    if dialect not in (Dialect.GEMINI, Dialect.MESSAGES):
        return messages
    joined: list[Message] = []
    for is_answer, group in groupby(messages, lambda m: m.role == "assistant" and m.tool is None):
        parts = list(group)
        joined += [Message("assistant", "".join(m.text for m in parts))] if is_answer else parts
    return joined


def _is_billing_header(message: Message) -> bool:
    is_short = len(message.text) < _MAX_BILLING_HEADER
    return message.role == "system" and is_short and message.text.startswith(_BILLING_HEADER)


def _name(value: Any) -> str:
    return value[:200] if isinstance(value, str) else ""


def as_json(value: Any, *, sort_keys: bool = False) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys)
    except RecursionError:
        return "[nested too deeply]"
