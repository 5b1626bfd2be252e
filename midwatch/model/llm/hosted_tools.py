"""The tools that a request lets the provider run, for a fee beyond that of the tokens."""

import re
from collections.abc import Iterator

from midwatch.model.llm.calls import Document, as_object, objects
from midwatch.model.llm.providers import Dialect

# The job runs these itself, or they cost only tokens. Any other tool is taken to have a fee.
_FREE = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|bash|text_editor|memory|advisor|web_fetch"
    r"|computer(?:_use|_toolset)?|browser_toolset|mcp(?:_toolset)?|tool_search\w*"
)
_FREE_IN_GEMINI = re.compile(
    r"function_declarations|code_execution|url_context|file_search|computer_use|mcp_servers"
)
_VERSION = re.compile(r"(?:_preview)?(?:_[0-9_]{8,10})?\Z")
_SHOWN = re.compile(r"[a-z_]{1,30}")  # Any other name could be a secret.
_SEARCHING_MODEL = re.compile(r"-search-(?:preview|api)|\A(?:groq/)?compound")


def with_fees(dialect: Dialect, request: Document) -> set[str]:
    """The names of the request's tools that have a fee, without versions, and safe to show."""
    names = _gemini(request) if dialect == Dialect.GEMINI else _typed(dialect, request)
    return {name if _SHOWN.fullmatch(name) else "of an unknown type" for name in names}


def _typed(dialect: Dialect, request: Document) -> Iterator[str]:
    if dialect not in (Dialect.CHAT, Dialect.RESPONSES, Dialect.MESSAGES):
        return
    for holder in (request, *objects(request.get("input"))):  # An input item can add tools.
        for tool in objects(holder.get("tools")):
            name = _VERSION.sub("", str(tool.get("type") or "function")[:100], count=1)
            environment = as_object(tool.get("environment")).get("type")
            if name == "shell" and environment in (None, "local"):
                continue
            if not _FREE.fullmatch(name):
                yield name
    if dialect == Dialect.RESPONSES and request.get("prompt"):
        yield "stored_prompt"  # Its tools are not in the request.
    options = (request.get("web_search_options"), request.get("search_parameters"))
    if options != (None, None) or _SEARCHING_MODEL.search(str(request.get("model"))[:200]):
        yield "built_in_search"


def _gemini(request: Document) -> Iterator[str]:
    for tool in objects(request.get("tools")):
        for key, value in tool.items():
            name = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key[:100])
            if value is not None and not _FREE_IN_GEMINI.fullmatch(name):
                yield "web_search" if name.startswith("google_search") else name
