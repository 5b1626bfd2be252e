"""Relays a WebSocket of the Responses API, and meters each response on it as a call."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from websockets.frames import Close
from websockets.protocol import Side

from midwatch.gateway.client_connection import ClientConnection
from midwatch.gateway.credentials.call import MAX_DOCUMENT_SIZE, MAX_NODES_IN_A_REPLY, MeteredCall
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.dialer import Streams
from midwatch.gateway.live_policy import refusal_for
from midwatch.gateway.messages import PIECE_SIZE, Body, Refusal, Request
from midwatch.gateway.requests import error_of
from midwatch.gateway.session import AttemptSession
from midwatch.gateway.upstream import UpstreamConnection
from midwatch.gateway.websocket import Message, WebSocket
from midwatch.model.errors import MidwatchError
from midwatch.model.llm.calls import MAX_NODES, Document, parse
from midwatch.model.llm.providers import Endpoint

_MAX_STREAMS = 256


@dataclass
class _Response:
    call: MeteredCall
    started: bool = False  # The server has begun it, so it costs money.
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class ModelSocket:
    def __init__(
        self, session: AttemptSession, client: ClientConnection, flow: Flow, endpoint: Endpoint
    ) -> None:
        self._session, self._client, self._flow, self._endpoint = session, client, flow, endpoint
        self._meter = session.credentials.meter
        self._destination = flow.call.destination
        # By `stream_id`. The server works on one response at a time for each.
        self._responses: dict[str, _Response] = {}
        self._job_left = False

    async def relay(
        self,
        job: Streams,
        early: bytes,
        upstream: UpstreamConnection,
        close_upstream: Callable[[], Awaitable[None]],
    ) -> None:
        """If the job leaves, the responses under way are still read to their ends and charged."""
        session, streams = self._session, (upstream.reader, upstream.writer)
        self._job = WebSocket(Side.SERVER, job, MAX_DOCUMENT_SIZE, self._note_activity)
        self._server = WebSocket(Side.CLIENT, streams, MAX_DOCUMENT_SIZE, session.decisions.count)
        background = session.credentials.background
        background.start(self._from_server(upstream.incoming.leftover, close_upstream))
        try:
            await asyncio.shield(background.start(self._from_job(early)))
        finally:
            self._job_left = True

    def _note_activity(self, _sent: int, _received: int) -> None:
        self._client.set_timeout(self._session.limits.idle_seconds)

    async def _from_job(self, early: bytes) -> None:
        watch = self._session.credentials.watch_messages()
        try:
            async for message in self._job.messages(early):
                await watch(message.data)
                await self._send_or_refuse(message)
        finally:
            self._job_left = True
            self._close_if_idle()

    async def _send_or_refuse(self, message: Message) -> None:
        kind, stream = _kind_and_stream(await _parsed(message.data, MAX_NODES))
        try:
            try:
                await self._send(message, kind, stream)
            except MidwatchError as error:
                raise refusal_for(error) from None
        except Refusal as refusal:
            await self._session.refuse(Flow(self._flow.call, self._flow.secrets), refusal)
            event = {"type": "error", "status": refusal.status, "error": error_of(refusal)}
            event |= {"stream_id": stream} if stream else {}
            await self._job.send(Message(json.dumps(event).encode()))

    async def _send(self, message: Message, kind: str, stream: str) -> None:
        """Every message is checked against the limits, as `response.steer` starts responses too."""
        session, live_policy = self._session, self._session.live_policy
        request = Request(self._destination, "POST", b"/", [], Body(message.data))
        await session.prepare()
        if live_policy.policy.checks_leaks(self._destination.host):
            await session.inspector.check(request, [])
        if kind != "response.create":
            await self._meter.check(request, self._endpoint, live_policy.state.budget)
            await live_policy.confirm(self._flow)
            if not self._job_left:
                await self._server.send(message)
            return
        while earlier := self._responses.get(stream):
            await earlier.ended.wait()
        call, data = await self._meter.begin(request, self._endpoint, live_policy.state.budget)
        try:
            await live_policy.confirm(self._flow)
            # The server may have begun another response on this stream meanwhile.
            while earlier := self._responses.get(stream):
                await earlier.ended.wait()
            if self._job_left or not self._server.is_open:
                raise ConnectionResetError
        except BaseException:
            await self._meter.end(call, billable=False)
            raise
        self._responses[stream] = _Response(call)
        await self._server.send(Message(data, message.binary))

    async def _from_server(self, early: bytes, close: Callable[[], Awaitable[None]]) -> None:
        def scrub(data: bytes) -> bytes:
            return self._session.credentials.scrub(self._destination, data)

        try:
            async for data, binary in self._server.messages(early):
                await self._read(clean := scrub(data))
                await self._job.send(Message(clean, binary))
                self._close_if_idle()
        finally:
            why = self._server.close_received
            reason = scrub(why.reason.encode())[:100].decode(errors="ignore") if why else ""
            self._server.close(None)
            self._job.close(why and Close(why.code, reason))
            await close()
            for stream in list(self._responses):
                with suppress(MidwatchError):
                    await self._end(stream, billable=True)

    async def _read(self, data: bytes) -> None:
        """A response is charged before the job gets its last event, as over HTTP."""
        event = await _parsed(data, MAX_NODES_IN_A_REPLY)
        kind, stream = _kind_and_stream(event)
        response = self._responses.get(stream)
        if response and (kind == "error" or (kind == "response.created" and response.started)):
            await self._end(stream, billable=response.started)
            response = None
        if response is None and "response" in event and len(self._responses) < _MAX_STREAMS:
            budget = self._session.live_policy.state.budget
            call = self._meter.unasked(self._destination.host, self._endpoint.dialect, budget)
            response = self._responses[stream] = _Response(call)
        if response is None:
            return
        if not event:
            response.call.reader.feed_unparsed(data)
        elif kind.startswith("response.") and not kind.startswith("response.steer"):
            response.started = True
            response.call.feed(event)
        if response.call.reader.ended:
            await self._end(stream, billable=True)

    async def _end(self, stream: str, *, billable: bool) -> None:
        response = self._responses[stream]
        try:
            await self._meter.end(response.call, billable=billable)
        finally:
            del self._responses[stream]
            response.ended.set()

    def _close_if_idle(self) -> None:
        if self._job_left and not self._responses:
            self._server.close(self._job.close_received)


async def _parsed(data: bytes, limit: int) -> Document:
    if len(data) <= PIECE_SIZE:
        return parse(data, limit) or {}
    return await asyncio.to_thread(parse, data, limit) or {}


def _kind_and_stream(message: Document) -> tuple[str, str]:
    return str(message.get("type")), str(message.get("stream_id") or "")[:256]
