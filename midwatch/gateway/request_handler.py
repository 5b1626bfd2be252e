"""One request's way out: rules, leak check, gates, credentials, and at last the server."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Hashable

from midwatch.gateway.client_connection import ClientConnection
from midwatch.gateway.credentials.decoding import encodings
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.messages import Body, Refusal, Request, Response
from midwatch.gateway.session import AttemptSession
from midwatch.gateway.tunnel import no_dns
from midwatch.gateway.upstream import UpstreamConnection
from midwatch.gateway.wire import Head
from midwatch.model.network.traffic import is_dns, is_install
from midwatch.model.units import MiB

_GLANCE = 0.05
_LARGEST_KEPT = MiB
_MAX_KEPT = 8


class RequestHandler:
    def __init__(
        self, post: AttemptSession, link: ClientConnection, head: Head, flow: Flow
    ) -> None:
        self.line: UpstreamConnection | None = None  # The connection on which the response came.
        self._post, self._link, self._head, self._flow = post, link, head, flow
        self._query = head.text.partition(b"?")[2]
        self._body_rules = post.permit.policy.body_rules(flow.call)
        self._bodies: list[Body] = []
        self._spooled = 0

    async def admit(self) -> None:
        """Refuse whatever can be refused on the head alone, before the body is asked for."""
        permit, flow = self._post.permit, self._flow
        await permit.refresh()
        if is_dns(flow.call, self._query, self._head.fields):
            raise no_dns()
        # An `ask` rule with a body pattern may be all that allows it.
        flow.in_body = tuple(rule for rule in self._body_rules if rule in permit.policy.ask)
        permit.decide(flow)

    async def travel(self, body: Body, gone: Callable[[], bool]) -> Response:
        post, head, flow = self._post, self._head, self._flow
        destination = flow.call.destination
        headers = head.headers
        if b"host" not in head.fields:
            headers = [(b"Host", destination.authority.encode()), *headers]
        path = str(flow.call.path)
        request = Request(destination, head.method, head.text, headers, body, path, flow.secrets)
        action = await self._inspect(request)
        if post.gates.watches_installs and is_install(flow.call, head.fields):
            self._link.deadline = math.inf
            await post.gates.pass_install(flow)
        if action == "ask":
            return await self._ask(request, gone)
        return await self._exchange(request)

    def close(self) -> None:
        for body in self._bodies:
            body.close()
        self._post.spooled -= self._spooled

    async def _inspect(self, request: Request) -> str:
        post, flow = self._post, self._flow
        request.body.reserve = self._reserve
        self._bodies.append(request.body)
        layers = []
        if b"content-encoding" in self._head.fields:
            layers = [layer for layer in encodings(request.headers) if layer != b"aws-chunked"]
        if self._body_rules:
            flow.in_body = await post.inspector.matching(request.body, layers, self._body_rules)
        action = post.permit.decide(flow).action
        if post.permit.policy.checks_leaks(request.destination.host):
            await post.inspector.check(request, layers)
            self._bodies.append(request.body)
        return action

    async def _ask(self, request: Request, gone: Callable[[], bool]) -> Response:
        """A client's timeout runs on while its sandbox is paused, so it may wake up and retry.

        What a person allowed is still sent, once, and the reply is kept for that retry.
        """
        gates, whole = self._post.gates, request.body.whole
        key = (self._flow.call, request.target, hashlib.sha256(whole or b"").digest())
        self._link.deadline = math.inf
        async with gates.turn:
            if whole is not None and key in gates.kept:
                self._flow.gate = "request"
                return gates.kept.pop(key)
            await gates.pass_request(self._flow, self._query)
            if whole is not None and not self._head.websocket:
                return await self._deliver_or_keep(request, key, gone)
        return await self._exchange(request)

    async def _deliver_or_keep(
        self, request: Request, key: Hashable, gone: Callable[[], bool]
    ) -> Response:
        post = self._post
        await post.permit.refresh(0)
        await post.permit.until_resumed()
        awake_at = time.monotonic() + post.limits.waking_seconds
        response = await self._exchange(request)
        async with contextlib.AsyncExitStack() as undelivered:
            undelivered.push_async_callback(response.aclose)
            while not gone():
                if time.monotonic() >= awake_at:
                    undelivered.pop_all()
                    return response
                await asyncio.sleep(_GLANCE)
            post.journal.note(self._flow, response.status)
            content = await _at_most(response.body, _LARGEST_KEPT)
        if content is not None and len(post.gates.kept) < _MAX_KEPT:
            post.gates.kept[key] = Response(response.status, response.headers, Body(content))
        raise ConnectionResetError

    async def _exchange(self, request: Request) -> Response:
        permit = self._post.permit
        self._link.flow = self._flow
        self._link.allow(self._post.limits.idle_seconds)
        await permit.until_resumed()
        return await self._post.credentials.exchange(
            request,
            self._send,
            revoked=permit.standing.revoked,
            budget=permit.standing.budget,
            is_token=permit.lease.is_token,
        )

    async def _send(self, request: Request) -> Response:
        await self._post.permit.clear(self._flow)
        upgrade = self._head.websocket
        response, self.line = await self._post.upstreams.send(request, websocket=upgrade)
        return response

    def _reserve(self, size: int) -> None:
        if self._post.spooled + size > self._post.limits.spool_bytes:
            raise Refusal(413, "too_large", "Too much is being uploaded at once; send it in turn.")
        self._post.spooled += size
        self._spooled += size


async def _at_most(body: Body, limit: int) -> bytes | None:
    content = bytearray()
    async for piece in body:
        content += piece
        if len(content) > limit:
            return None
    return bytes(content)
