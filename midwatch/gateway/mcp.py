"""Applies a task's `mcp` tool lists to one request, and to its reply."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from dataclasses import replace

from midwatch.gateway.credentials.decoding import uncompressed
from midwatch.gateway.credentials.replies import is_event_stream
from midwatch.gateway.decision_log import Flow, McpTool
from midwatch.gateway.event_stream import data_of, take_events, with_data
from midwatch.gateway.messages import Body, Refusal, Request, Response
from midwatch.gateway.session import AttemptSession
from midwatch.model.errors import Invalid
from midwatch.model.llm.calls import has_too_many_nodes
from midwatch.model.network.mcp import Message, RemoteServer, read_message, without_denied_tools
from midwatch.model.units import MiB, format_size

_MAX_MESSAGE_SIZE = 8 * MiB
_INVALID_PARAMS = -32602  # What MCP answers for an unknown tool.
# Some servers decode a body as its Content-Type says, and in UTF-7 `tools+AC8-call` is a call.
_ODD_CHARSET = re.compile(
    rb'charset(?!\s*=\s*"?(?:utf-?8|us-ascii|iso-8859-1)"?\s*(?:;|\Z))', re.IGNORECASE
)


class McpGuard:
    """For a request to a host that has one of the task's MCP servers."""

    def __init__(self, session: AttemptSession, flow: Flow, on_host: list[RemoteServer]) -> None:
        self._session, self._flow = session, flow
        self._servers = [server for server in on_host if server.serves(flow.call)]
        self._restricted = [server for server in on_host if server.is_restricted]
        self._message = Message(None, "", None)
        self.question: str | None = None  # What a person must allow before it is sent.

    async def check(self, request: Request, layers: list[bytes], *, websocket: bool) -> None:
        """Raises Refusal."""
        if websocket and self._restricted:
            raise _bypass(self._restricted[0], "A WebSocket to its host")
        if request.body.length == 0:
            return
        kinds = (value for name, value in request.headers if name.lower() == b"content-type")
        if self._restricted and any(map(_ODD_CHARSET.search, kinds)):
            raise _bypass(self._restricted[0], "A body in another charset than UTF-8")
        if not self._servers:
            rules = [server.bypass for server in self._restricted[:1]]
            if rules and await self._session.inspector.matching(request.body, layers, rules):
                raise _bypass(self._restricted[0], "A request for tools to another URL of its host")
            return
        if not layers and (request.body.length or 0) <= _MAX_MESSAGE_SIZE:
            await request.body.spool()  # Before the lock, so that a slow upload holds up no other.
        async with self._session.inspector.whole_body:
            content = None if layers else await request.body.read(_MAX_MESSAGE_SIZE)
            if refusal := await asyncio.to_thread(self._decide, request, content):
                raise refusal

    def as_error(self, refusal: Refusal) -> Refusal:
        """Answer a refused call in JSON-RPC, as many clients end their session on an HTTP error."""
        if self._message.call and isinstance(self._message.id, str | int):
            error = {"code": _INVALID_PARAMS, "message": refusal.message}
            body = json.dumps({"jsonrpc": "2.0", "id": self._message.id, "error": error}).encode()
            kind, reason = b"application/json", refusal.reason.encode()
            headers = [(b"Content-Type", kind), (b"X-Midwatch-Refusal", reason)]
            refusal.reply = Response(200, headers, Body(body))
        return refusal

    async def filtered(self, request: Request, response: Response) -> Response:
        """Hide unlisted tools. A GET can resume the stream of an earlier `tools/list`."""
        may_list = request.method == "GET" or self._message.method.casefold() == "tools/list"
        if not (may_list and any(server.tools is not None for server in self._servers)):
            return response
        try:
            response = uncompressed(response)
            if is_event_stream(response):
                return replace(response, body=Body(self._events(response.body)))
            if (content := await response.body.take(_MAX_MESSAGE_SIZE)) is None:
                raise _reply_too_large()
            return replace(response, body=Body(await self._hidden(content) or content))
        except BaseException:
            await response.aclose()
            raise

    def _decide(self, request: Request, content: bytes | None) -> Refusal | None:
        try:
            if content is None or has_too_many_nodes(content):
                raise Invalid(f"is compressed, or is over {format_size(_MAX_MESSAGE_SIZE)}")
            if not content:
                return None
            self._message = message = read_message(content)
            _check_headers(request, message)
        except Invalid as error:
            why = f"Midwatch cannot check this MCP request, as it {error}; send one plain message."
            return Refusal(400, "mcp_unreadable", why)
        if message.call is None:
            return None
        tool, server = self._session.decisions.safe(message.call.name), self._servers[0].name
        self._flow.mcp_tool = McpTool(server, tool)
        actions = {server.action(message.call.name) for server in self._servers}
        if "deny" in actions:
            why = f"The task's `mcp.{server}.tools` does not list {tool}; use a tool that it lists."
            return Refusal(403, "mcp_tool", why)
        if "ask" in actions:
            arguments = json.dumps(message.call.arguments or {}, ensure_ascii=False)
            self.question = f"{server}.{tool} {self._session.credentials.redact(arguments)}"
        return None

    async def _events(self, body: Body) -> AsyncIterator[bytes]:
        held = bytearray()
        async for piece in body:
            for event in take_events(held, piece):
                yield await self._event(event)
            if len(held) > _MAX_MESSAGE_SIZE:
                raise _reply_too_large()
        yield await self._event(bytes(held))

    async def _event(self, event: bytes) -> bytes:
        hidden = await self._hidden(data_of(event))
        return event if hidden is None else with_data(event, hidden)

    async def _hidden(self, message: bytes) -> bytes | None:
        if b'"tools"' not in message:
            return None
        if has_too_many_nodes(message):
            raise _reply_too_large()
        return await asyncio.to_thread(without_denied_tools, message, self._servers)


def _check_headers(request: Request, message: Message) -> None:
    """Newer clients repeat the method and the tool in headers, by which a proxy may route."""
    stated = {b"mcp-method": message.method}
    if message.call and message.call.name.isascii():
        stated[b"mcp-name"] = message.call.name
    for name, value in request.headers:
        if stated.get(name.lower(), sent := value.decode("latin-1")) != sent:
            raise Invalid("has an Mcp-Method or Mcp-Name header that differs from its body")


def _bypass(server: RemoteServer, what: str) -> Refusal:
    return Refusal(
        403,
        "mcp_bypass",
        f"The task limits the tools of the MCP server {server.name}. {what} would get round "
        "that; use Streamable HTTP at the server's `url`.",
    )


def _reply_too_large() -> Refusal:
    why = (
        "The MCP server's reply is too large to be checked for unlisted tools; have it send pages."
    )
    return Refusal(502, "reply_unreadable", why)
