"""Model request and reply JSON: adding to requests, and reading usage from replies."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from midwatch.model.llm.providers import Dialect

Document = dict[str, Any]

# Parsed, `[{},{},...]` takes 25 times its size, so a limit on bytes is not enough.
MAX_NODES = 500_000
BYTES_PER_TOKEN = 4  # For an estimate, where a provider reports nothing.

# Fields that name something which the provider keeps under the key's account.
_REFERENCE = re.compile(
    r"(?:file|vector_store|previous_response|conversation|container|skill|approval_request)_ids?"
    r"|conversation|container"
)
_GEMINI_REFERENCE = re.compile(r"cached_?content|file_?uri|file_?search_?store_?names", re.I)
# An input item with one of these carries its own content, so its id need not be looked up.
_ITEM_CONTENT = ("content", "arguments", "input", "output", "action", "tools", "encrypted_content")
_STORED_FILE = re.compile(r"https?://[^/]*/v1/files/([^/?#]*)", re.IGNORECASE)
_TEXT_FIELDS = {"content", "text", "delta", "arguments", "partial_json", "thinking", "reasoning"}
_LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete", "response.failed"}
_USAGE_FIELDS = {Dialect.PREDICTION: "metrics", Dialect.GEMINI: "usageMetadata"}
# Tools that a provider runs for a fee which its `usage` leaves out.
_HOSTED = {"web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"}
_MAX_SEARCHES = 100_000
_FREE_ACTIONS = ("open_page", "find", "find_in_page")  # Of a web search.
_TAIL = 4096
_ENDED = {"succeeded", "failed", "canceled", "aborted"}


def has_too_many_nodes(data: bytes, limit: int = MAX_NODES) -> bool:
    """Whether JSON has more than `limit` commas and opening brackets, without parsing it."""
    if _nodes(data) <= limit:
        return False
    # Ignore those inside strings. UTF-16, which has zero bytes, cannot be split this way.
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if b"\0" in bare or bare.count(b'"') > 4 * limit:
        return True
    return _nodes(b"".join(bare.split(b'"')[::2])) > limit


def parse(data: bytes | None, limit: int = MAX_NODES) -> Document | None:
    if not data or has_too_many_nodes(data, limit):
        return None
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def as_object(value: Any) -> Document:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Document]:
    """The objects in a list. Gemini also takes a single object where a list is expected."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def system_note(today: date) -> str:
    return (
        f"Today is {today:%A}, {today.isoformat()}. Before you create a file, look for an "
        "existing one that serves the purpose, and update that instead of making a copy."
    )


def with_note(dialect: Dialect, document: Document, note: str) -> Document:
    """Add to the system prompt that is there, as some chat templates take only one."""
    if dialect in (Dialect.MESSAGES, Dialect.RESPONSES):
        key = "system" if dialect == Dialect.MESSAGES else "instructions"
        return document | {key: _extended(document.get(key), note)}
    if dialect == Dialect.GEMINI:
        key = "system_instruction" if "system_instruction" in document else "systemInstruction"
        system = as_object(document.get(key))
        return document | {key: system | {"parts": [*objects(system.get("parts")), {"text": note}]}}
    messages = document.get("messages")
    if dialect != Dialect.CHAT or not isinstance(messages, list):
        return document
    first = messages[0] if messages and isinstance(messages[0], dict) else {}
    if first.get("role") in ("system", "developer"):
        messages = [first | {"content": _extended(first.get("content"), note)}, *messages[1:]]
    else:
        messages = [{"role": "system", "content": note}, *messages]
    return document | {"messages": messages}


def with_usage(dialect: Dialect, document: Document) -> Document:
    """Request usage: OpenAI's chat streams report it only when asked."""
    options = as_object(document.get("stream_options"))
    streams = dialect in (Dialect.CHAT, Dialect.COMPLETION) and document.get("stream")
    if not streams or options.get("include_usage") is True:
        return document
    return document | {"stream_options": options | {"include_usage": True}}


def references(dialect: Dialect, document: Document) -> set[str]:
    """The ids of the stored objects that a request would read."""
    found: list[Any] = [document.get("prompt")] if dialect == Dialect.RESPONSES else []
    if dialect == Dialect.RESPONSES:
        found += [item for item in objects(document.get("input")) if not _has_content(item)]
    read = {k: v for k, v in document.items() if k not in ("metadata", "client_metadata")}
    for key, value in _fields(read, tool_inputs=dialect != Dialect.MESSAGES):
        if _GEMINI_REFERENCE.fullmatch(key):
            found.append(value)
        elif dialect == Dialect.GEMINI:
            continue  # The arguments of the job's tools are objects with arbitrary keys.
        elif _REFERENCE.fullmatch(key) or (key == "audio" and isinstance(value, dict)):
            found.append(value)
        elif dialect == Dialect.PREDICTION and isinstance(value, str):
            found += _STORED_FILE.findall(value)
    ids = (item.get("id") if isinstance(item, dict) else item for item in found)
    return {str(one) for one in ids if one is not None}


def item_ids(dialect: Dialect, document: Document) -> set[str]:
    """The ids on input items that carry their own content. Clients such as Codex make them up."""
    items = objects(document.get("input")) if dialect == Dialect.RESPONSES else []
    return {str(item["id"]) for item in items if item.get("id") is not None and _has_content(item)}


def without_item_ids(document: Document, ids: Collection[str]) -> Document:
    """Drop these ids from the input items, so that the provider looks nothing up by them."""
    if not ids:
        return document
    given = document["input"]
    items = [
        {key: value for key, value in item.items() if key != "id" or str(value) not in ids}
        if isinstance(item, dict)
        else item
        for item in (given if isinstance(given, list) else [given])
    ]
    return document | {"input": items}


@dataclass
class UsageReader:
    """Accumulates the usage that a reply reports, in one document or a stream of events."""

    dialect: Dialect
    model: str = ""
    usage: Document = field(default_factory=dict)
    service_tier: str = ""
    ids: list[str] = field(default_factory=list)  # Objects that the provider stored.
    hosted_tools: Counter[str] = field(default_factory=Counter)  # How often each was used.
    text_bytes: int = 0
    ended: bool = False

    def feed(self, event: Document) -> None:
        kind = str(event.get("type"))
        inner = as_object(event.get("response")) or as_object(event.get("message")) or event
        self.model = _text(inner.get("model") or inner.get("modelVersion")) or self.model
        self.service_tier = _text(inner.get("service_tier")) or self.service_tier
        reported = inner.get(_USAGE_FIELDS.get(self.dialect, "usage"))
        # Anthropic's later counts are totals, and leave out or null what has not changed.
        self.usage |= {key: n for key, n in as_object(reported).items() if n is not None}
        if self.dialect == Dialect.PREDICTION:
            self.ended = str(inner.get("status")) in _ENDED
        else:
            self.ended = kind in _LAST_EVENTS
        if self.dialect in (Dialect.PREDICTION, Dialect.RESPONSES, Dialect.MESSAGES):
            self._collect_ids(inner, as_object(event.get("delta")))
        self._count_hosted_tools(event, inner)
        if not (self.ended or kind.endswith(".done") or "data" in event):
            texts = (v for k, v in _fields(event) if k in _TEXT_FIELDS and isinstance(v, str))
            self.text_bytes += sum(map(len, texts))

    def feed_unparsed(self, reply: bytes) -> None:
        """Meter a reply too large to parse: by the usage at its end, or else by its size."""
        # These two dialects echo the job's fields, so a job could forge the usage.
        if self.dialect not in (Dialect.RESPONSES, Dialect.PREDICTION):
            name = _USAGE_FIELDS.get(self.dialect, "usage")
            _, found, rest = reply[-_TAIL:].decode(errors="replace").rpartition(f'"{name}":')
            with suppress(ValueError, RecursionError):
                if found and (usage := as_object(json.JSONDecoder().raw_decode(rest.lstrip())[0])):
                    self.usage |= usage
                    return
        self.text_bytes += len(reply)

    def _count_hosted_tools(self, event: Document, reply: Document) -> None:
        if self.dialect == Dialect.GEMINI:
            for candidate in objects(reply.get("candidates")):
                queries = as_object(candidate.get("groundingMetadata")).get("webSearchQueries")
                if queries and isinstance(queries, list):
                    per_prompt = self.model.startswith(("gemini-1", "gemini-2"))
                    self.hosted_tools["web_search"] = 1 if per_prompt else len(queries)
        elif self.dialect == Dialect.MESSAGES:
            if reply.get("container") or as_object(event.get("delta")).get("container"):
                self.hosted_tools["code_execution"] = 1
            searches = as_object(self.usage.get("server_tool_use")).get("web_search_requests")
            if isinstance(searches, int) and searches > 0:
                self.hosted_tools["web_search"] = min(searches, _MAX_SEARCHES)
        elif self.dialect == Dialect.RESPONSES:
            if items := objects(reply.get("output")):
                self.hosted_tools.clear()
            elif event.get("type") == "response.output_item.done":
                items = objects(event.get("item"))
            for item in items:
                kind, action = str(item.get("type")), as_object(item.get("action")).get("type")
                if kind in _HOSTED and action not in _FREE_ACTIONS:
                    self.hosted_tools[kind.removesuffix("_call")] += 1

    def _collect_ids(self, reply: Document, delta: Document) -> None:
        made = [reply.get("container"), delta.get("container")]
        if self.dialect != Dialect.MESSAGES:
            made.append(reply)
        if self.dialect == Dialect.RESPONSES and isinstance(reply.get("output"), list):
            made += reply["output"]
        fresh = (_text(as_object(thing).get("id")) for thing in made)
        self.ids = list(dict.fromkeys([*self.ids, *filter(None, fresh)]))


def _nodes(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def _fields(document: Document, *, tool_inputs: bool = True) -> Iterator[tuple[str, Any]]:
    """Every field at any depth. A list's items are each yielded under the list's key."""
    waiting = list(document.items())
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, list):
            waiting += [(key, item) for item in value]
            continue
        yield key, value
        if isinstance(value, dict):
            # Anthropic sends the arguments of the job's tools as objects with arbitrary keys.
            opaque = "input" if not tool_inputs and value.get("type") == "tool_use" else None
            waiting += [pair for pair in value.items() if pair[0] != opaque]


def _extended(prompt: Any, note: str) -> Any:
    if isinstance(prompt, list):
        return [*prompt, {"type": "text", "text": note}]
    return f"{prompt}\n\n{note}" if prompt else note


def _has_content(item: Document) -> bool:
    kind = item.get("type")
    fields = ("encrypted_content",) if kind == "reasoning" else _ITEM_CONTENT
    return kind != "item_reference" and any(item.get(name) is not None for name in fields)


def _text(value: Any) -> str:
    return value if isinstance(value, str) and len(value) <= 256 and value.isprintable() else ""
