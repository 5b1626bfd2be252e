"""Takes one request through the rules, leak check, gates and credentials to the server."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Hashable

from midwatch.gateway.client_connection import ClientConnection
from midwatch.gateway.credentials.decoding import encodings
from midwatch.gateway.credentials.refusals import use_http
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.learning import ask_if_unlisted
from midwatch.gateway.mcp import McpGuard
from midwatch.gateway.messages import Body, Refusal, Request, Response
from midwatch.gateway.session import AttemptSession
from midwatch.gateway.tunnel import no_dns
from midwatch.gateway.upstream import UpstreamConnection
from midwatch.gateway.wire import Head
from midwatch.model.llm.providers import Endpoint, socket_endpoint_of
from midwatch.model.network.traffic import is_dns, is_install
from midwatch.model.units import MiB

_POLL_SECONDS = 0.05
_MAX_SAVED_SIZE = MiB
_MAX_SAVED_REPLIES = 8


class RequestHandler:
    def __init__(
        self, session: AttemptSession, client: ClientConnection, head: Head, flow: Flow
    ) -> None:
        self.upstream: UpstreamConnection | None = None  # Set once a response arrives.
        self._session, self._client, self._head, self._flow = session, client, head, flow
        self._query = head.text.partition(b"?")[2]
        self._body_rules = session.live_policy.policy.body_rules(flow.call)
        self.socket_endpoint: Endpoint | None = None  # Set for a WebSocket that is metered.
        if head.websocket:
            host, path = flow.call.destination.host, str(flow.call.path)
            self.socket_endpoint = socket_endpoint_of(host, path)
        self._mcp: McpGuard | None = None
        if servers := session.live_policy.policy.mcp_servers:
            on_host = [server for server in servers if server.host == flow.call.destination.host]
            self._mcp = McpGuard(session, flow, on_host) if on_host else None
        self._bodies: list[Body] = []
        self._spooled = 0

    async def check_policy(self) -> None:
        """Apply the checks that need only the request head, before the body is read."""
        live_policy, flow = self._session.live_policy, self._flow
        await live_policy.refresh()
        if is_dns(flow.call, self._query, self._head.fields):
            raise no_dns()
        # An `ask` rule with a body pattern may be all that allows it.
        flow.in_body = tuple(rule for rule in self._body_rules if rule in live_policy.policy.ask)
        await ask_if_unlisted(self._session, self._client, flow)
        try:
            live_policy.decide(flow)
        except Refusal as refusal:
            if self.socket_endpoint and refusal.reason in ("not_allowed", "denied"):
                self._refuse_model_socket()
            raise

    async def forward(self, body: Body, disconnected: Callable[[], bool]) -> Response:
        head, flow = self._head, self._flow
        destination = flow.call.destination
        headers = head.headers
        if b"host" not in head.fields:
            headers = [(b"Host", destination.authority.encode()), *headers]
        path = str(flow.call.path)
        request = Request(destination, head.method, head.text, headers, body, path, flow.secrets)
        if self._mcp is None:
            return await self._pass(request, disconnected)
        try:
            response = await self._pass(request, disconnected)
        except Refusal as refusal:
            raise self._mcp.as_error(refusal) from None
        return await self._mcp.filtered(request, response)

    def close(self) -> None:
        for body in self._bodies:
            body.close()
        self._session.spooled -= self._spooled

    def _refuse_model_socket(self) -> None:
        """Refuse a denied model WebSocket with a 426. It is a denial only if POST is denied too."""
        flow = self._flow
        posted = Flow(flow.call._replace(methods=frozenset({"POST"})))
        try:
            self._session.live_policy.decide(posted)
        except Refusal as denial:
            flow.suggestion = posted.suggestion
            raise Refusal(426, denial.reason, denial.message) from None
        raise use_http("The task's rules do not allow this WebSocket")

    async def _pass(self, request: Request, disconnected: Callable[[], bool]) -> Response:
        gates = self._session.gates
        action = await self._inspect(request)
        if gates.watches_installs and is_install(self._flow.call, self._head.fields):
            self._client.deadline = math.inf
            await gates.pass_install(self._flow)
        if action == "ask":
            return await self._ask(request, disconnected)
        return await self._exchange(request)

    async def _inspect(self, request: Request) -> str:
        session, flow = self._session, self._flow
        request.body.reserve = self._reserve
        self._bodies.append(request.body)
        layers = []
        if b"content-encoding" in self._head.fields:
            layers = [layer for layer in encodings(request.headers) if layer != b"aws-chunked"]
        if self._body_rules:
            flow.in_body = await session.inspector.matching(request.body, layers, self._body_rules)
        action = session.live_policy.decide(flow).action
        if self._mcp:
            await self._mcp.check(request, layers, websocket=self._head.websocket)
            action = "ask" if self._mcp.question else action
        if session.live_policy.policy.checks_leaks(request.destination.host):
            await session.inspector.check(request, layers)
            self._bodies.append(request.body)
        return action

    async def _ask(self, request: Request, disconnected: Callable[[], bool]) -> Response:
        """A client's timeout runs on while its sandbox is paused, so it may wake up and retry.

        What a person allowed is still sent, once, and the reply is kept for that retry.
        """
        gates, whole = self._session.gates, request.body.whole
        key = (self._flow.call, request.target, hashlib.sha256(whole or b"").digest())
        question = self._mcp.question if self._mcp else None
        self._client.deadline = math.inf
        async with gates.lock:
            if whole is not None and key in gates.replies:
                self._flow.gate = "mcp" if question else "request"
                return gates.replies.pop(key)
            if question:
                await gates.pass_tool_call(self._flow, question)
            else:
                await gates.pass_request(self._flow, self._query)
            if whole is not None and not self._head.websocket:
                return await self._deliver_or_save(request, key, disconnected)
        return await self._exchange(request)

    async def _deliver_or_save(
        self, request: Request, key: Hashable, disconnected: Callable[[], bool]
    ) -> Response:
        session = self._session
        await session.live_policy.refresh(0)
        await session.live_policy.until_resumed()
        deliver_at = time.monotonic() + session.limits.resume_seconds
        response = await self._exchange(request)
        async with contextlib.AsyncExitStack() as undelivered:
            undelivered.push_async_callback(response.aclose)
            while not disconnected():
                if time.monotonic() >= deliver_at:
                    undelivered.pop_all()
                    return response
                await asyncio.sleep(_POLL_SECONDS)
            session.decisions.record(self._flow, response.status)
            content = await response.body.take(_MAX_SAVED_SIZE)
        if content is not None and len(session.gates.replies) < _MAX_SAVED_REPLIES:
            session.gates.replies[key] = Response(response.status, response.headers, Body(content))
        raise ConnectionResetError

    async def _exchange(self, request: Request) -> Response:
        live_policy = self._session.live_policy
        self._client.flow = self._flow
        self._client.set_timeout(self._session.limits.idle_seconds)
        await live_policy.until_resumed()
        return await self._session.credentials.exchange(
            request,
            self._send,
            revoked=live_policy.state.revoked,
            budget=live_policy.state.budget,
            is_token=live_policy.lease.is_token,
        )

    async def _send(self, request: Request) -> Response:
        await self._session.live_policy.authorize(self._flow)
        upgrade = self._head.websocket
        response, self.upstream = await self._session.upstreams.send(request, websocket=upgrade)
        return response

    def _reserve(self, size: int) -> None:
        if self._session.spooled + size > self._session.limits.spool_bytes:
            raise Refusal(413, "too_large", "Too many large uploads at once; send them singly.")
        self._session.spooled += size
        self._spooled += size
