"""A task's remote MCP servers, and what a job may ask of them. The transport is Streamable HTTP."""

import json
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from midwatch.model.errors import Invalid
from midwatch.model.network.rules import Call, Rule, parse_rule
from midwatch.model.task import BodyRule, McpServer, TaskSpec

_FIELDS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_CALL_FIELDS = ("name", "arguments")
_URL = re.compile(r"(https?://[^/?#*\s]+)([^?#*\s]*)(?:\?[^#\s]*)?")
_MAX_SERVERS = 50
# A request for tools, or JSON in UTF-16 or UTF-32, in which none could be recognised.
_ASKS_FOR_TOOLS = r'(?i)"tools/(?:call|list)"|^\C{0,3}?\x00*[\s{\[]\x00{1,3}[\s{"]\x00'


class ToolCall(NamedTuple):
    name: str
    arguments: Any


class Message(NamedTuple):
    """A JSON-RPC message from the job."""

    id: Any
    method: str
    call: ToolCall | None


@dataclass(frozen=True)
class RemoteServer:
    name: str
    rules: tuple[Rule, ...]  # They allow its URL, with and without a final slash.
    tools: tuple[str, ...] | None
    ask: tuple[str, ...]
    bypass: Rule  # Matches a request for tools to any URL of its host.

    @property
    def host(self) -> str:
        return self.rules[0].host

    @property
    def port(self) -> int:
        return self.rules[0].scheme_ports[0][1]

    @property
    def is_restricted(self) -> bool:
        return self.tools is not None or bool(self.ask)

    def serves(self, call: Call) -> bool:
        """Whether some server might take this request to be for this URL."""
        return self.rules[0].may_match(call._replace(methods=frozenset({"POST"})))

    def action(self, tool: str) -> Literal["allow", "ask", "deny"]:
        """As with network rules, `ask` is read widely and `tools` narrowly."""
        listed = self.tools is None or _matches(tool, self.tools) or _matches(tool, self.ask)
        if not listed:
            return "deny"
        asks = _matches(tool.strip().casefold(), tuple(name.casefold() for name in self.ask))
        return "ask" if asks else "allow"


def remote_servers(spec: TaskSpec) -> tuple[RemoteServer, ...]:
    return tuple(_remote(name, server) for name, server in spec.mcp.items() if server.url)


def check_task(spec: TaskSpec) -> None:
    if len(spec.mcp) > _MAX_SERVERS:
        raise Invalid(f"`mcp` may have {_MAX_SERVERS} servers; remove some.")
    for name, server in spec.mcp.items():
        if bool(server.url) == bool(server.command):
            raise Invalid(f"The `mcp` server {name} needs either `url` or `command`; give it one.")
        if server.command and (server.tools is not None or server.ask):
            raise Invalid(
                f"The `mcp` server {name} runs inside the sandbox, where the gateway cannot limit "
                "its tools; remove `tools` and `ask`, or run it elsewhere and give its `url`."
            )
    names: dict[str, str] = {}
    for remote in remote_servers(spec):
        if (first := names.setdefault(remote.rules[0].text.lower(), remote.name)) != remote.name:
            raise Invalid(
                f"The `mcp` servers {first} and {remote.name} differ at most in their query, "
                "which the gateway does not match; join them into one."
            )


def read_message(body: bytes) -> Message:
    """Raises Invalid unless every server would read the same method and tool from it."""
    try:
        document = json.loads(body.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise Invalid("is not UTF-8 JSON, or has a key twice") from None
    if not isinstance(document, dict) or not document.keys() <= _FIELDS:
        raise Invalid("is not a single JSON-RPC message")
    method, params = document.get("method", ""), document.get("params")
    if not isinstance(method, str):
        raise Invalid("has a method that is not a string")
    if method.strip().casefold() != "tools/call":
        return Message(document.get("id"), method, None)
    if not isinstance(params, dict) or not isinstance(params.get("name"), str):
        raise Invalid("names no tool")
    # Some JSON libraries match a key in any case.
    if any(key.casefold() in _CALL_FIELDS and key not in _CALL_FIELDS for key in params):
        raise Invalid("spells `name` or `arguments` in another case")
    return Message(document.get("id"), method, ToolCall(params["name"], params.get("arguments")))


def without_denied_tools(reply: bytes, servers: list[RemoteServer]) -> bytes | None:
    """A result of `tools/list` without what may not be called. None for any other message."""
    try:
        document = json.loads(reply)
        listed = [
            tool
            for tool in document["result"]["tools"]
            if all(server.action(str(tool["name"])) != "deny" for server in servers)
        ]
        return json.dumps(document | {"result": document["result"] | {"tools": listed}}).encode()
    except (ValueError, RecursionError, LookupError, TypeError):
        return None


def _remote(name: str, server: McpServer) -> RemoteServer:
    if not (url := _URL.fullmatch(server.url or "")):
        raise Invalid(
            f"The `mcp` server {name} has the URL {str(server.url)[:200]!r}, which cannot be read; "
            "write it like https://mcp.example.com/mcp."
        )
    paths = dict.fromkeys([url[2].rstrip("/") or "/", url[2].rstrip("/") + "/"])
    rules = tuple(parse_rule(f"GET,POST,DELETE {url[1]}{path}") for path in paths)
    bypass = parse_rule(BodyRule(request=rules[0].host, body=_ASKS_FOR_TOOLS))
    return RemoteServer(name, rules, server.tools, server.ask, replace(bypass, text=f"mcp.{name}"))


def _matches(tool: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(tool, pattern) for pattern in patterns)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(document := dict(pairs)) < len(pairs):
        raise ValueError
    return document
