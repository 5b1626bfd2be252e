"""One call to a model, read to its end even if the job disconnects.

The call is charged before the job gets the last of the reply, so that the budget check for the
job's next call includes it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import quote

import structlog

from midwatch.gateway.credentials.decoding import uncompressed
from midwatch.gateway.credentials.replies import is_event_stream
from midwatch.gateway.credentials.swap import KEY_HEADERS
from midwatch.gateway.credentials.transcript import Turn
from midwatch.gateway.event_stream import EVENT_END, data_of, take_events
from midwatch.gateway.messages import PIECE_SIZE, Body, Refusal, Request, Response
from midwatch.model.errors import MidwatchError
from midwatch.model.llm.calls import (
    MAX_NODES,
    Document,
    UsageReader,
    has_too_many_nodes,
    objects,
    parse,
)
from midwatch.model.llm.prices import CallInfo
from midwatch.model.llm.providers import Dialect
from midwatch.model.units import MiB

MAX_DOCUMENT_SIZE = 32 * MiB
MAX_NODES_IN_A_REPLY = 2 * MAX_NODES  # A reply may echo the request.

_CANCEL_SECONDS = 5
_PIECES_AHEAD = 16
_POLL_SECONDS = 2
_POLL_FAILURES = 5

T = TypeVar("T")

_log = structlog.get_logger()


@dataclass(eq=False, kw_only=True)
class MeteredCall:
    """What the meter knows of a call, over HTTP or on a WebSocket."""

    info: CallInfo
    reader: UsageReader
    shared: bool = False
    has_slot: bool = False
    number: int | None = None  # Set while the database lists it as under way.
    turn: Turn | None = None  # Set if the run has a transcript.

    @property
    def abandoned(self) -> bool:
        return False

    def feed(self, document: Document) -> None:
        self.reader.feed(document)
        if self.turn:
            self.turn.reply.feed(document)


@dataclass(eq=False, kw_only=True)
class Call(MeteredCall):
    request: Request
    forward: Callable[[Request], Awaitable[Response]]
    charge: Callable[["Call", bool], Awaitable[None]]
    claim: Callable[["Call"], Awaitable[None]]
    parsing: asyncio.Lock  # Per attempt, so only one large document is in memory at a time.
    hides_usage: bool = False  # The gateway asked for the usage, so the job does not expect it.
    _head: asyncio.Future[Response] = field(default_factory=asyncio.Future)
    _pieces: asyncio.Queue[bytes | Exception | None] = field(
        default_factory=lambda: asyncio.Queue(_PIECES_AHEAD)
    )
    _listening: bool = True
    _charging: asyncio.Future[None] | None = None
    _charged: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def abandoned(self) -> bool:
        return not self._listening

    async def reply(self) -> Response:
        try:
            return await self._head
        except asyncio.CancelledError:
            await self._detach()
            raise

    async def run(self) -> None:
        if self.abandoned:
            return
        try:
            response = await self.forward(self.request)
        except (asyncio.CancelledError, Refusal) as error:
            if not isinstance(error, Refusal) or error.after_sending:
                await self._charge_once(complete=False)
            raise
        billable = 200 <= response.status < 300
        try:
            await self._relay(response, billable)
            if billable and self.reader.dialect == Dialect.PREDICTION:
                await self._poll_until_done()
        finally:
            if billable:
                await self._charge_once(complete=False)

    def fail(self, error: Exception) -> None:
        """Pass the error to the job, unless it already has the whole reply."""
        if not self._head.done():
            self._head.set_exception(error)
        elif self._listening:
            self._listening = False
            if self._pieces.full():
                self._pieces.get_nowait()
            self._pieces.put_nowait(error)
        elif not isinstance(error, Refusal | OSError):
            _log.error("metering failed", exc_info=error)

    async def observe(self, response: Response) -> Response:
        """Read usage from a status reply for this prediction, polled by the job or by us."""
        try:
            response = uncompressed(response)
            content = await response.body.read(MAX_DOCUMENT_SIZE)
            if response.status < 300 and content:
                await self._parse(self._feed_document, content)
                if self.reader.ended:
                    await self._charge_once(complete=True)
        except BaseException:
            await response.aclose()
            raise
        return response

    async def _relay(self, response: Response, billable: bool) -> None:
        try:
            pieces, length = aiter(response.body), response.body.length
            if billable:
                response = uncompressed(response)
                streams = is_event_stream(response)
                pieces = (self._events if streams else self._document)(response.body)
                length = None if streams else response.body.length
            if not self._head.done():
                body = Body(self._queued_pieces(), length)
                self._head.set_result(replace(response, body=body, aclose=self._detach))
            async for piece in pieces:
                if self._listening:
                    await self._pieces.put(piece)
            if self._listening:
                await self._pieces.put(None)
                self._listening = False
        finally:
            await response.aclose()

    async def _queued_pieces(self) -> AsyncIterator[bytes]:
        while (piece := await self._pieces.get()) is not None:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    async def _detach(self) -> None:
        self._listening = False
        while not self._pieces.empty():
            self._pieces.get_nowait()

    async def _document(self, body: Body) -> AsyncIterator[bytes]:
        content, last = bytearray(), b""
        async for piece in body:
            if last:
                yield last
            last = piece
            if len(content) <= MAX_DOCUMENT_SIZE:
                content += piece
        await self._parse(self._feed_reply, bytes(content))
        await self.claim(self)
        if self.reader.ended or self.reader.dialect != Dialect.PREDICTION:
            await self._charge_once(complete=True)
        if last:
            yield last

    async def _events(self, body: Body) -> AsyncIterator[bytes]:
        held = bytearray()
        async for piece in body:
            events = take_events(held, piece)
            ready = [event for event in events if await self._parse(self._feed_event, event)]
            if len(held) > MAX_DOCUMENT_SIZE:
                ready.append(bytes(held))
                held.clear()
            if self.reader.ended:
                await self._end_stream(complete=True)
            if ready:
                yield b"".join(ready)
        passes = await self._parse(self._feed_event, bytes(held))
        # A chat stream reports usage in its last event, and some servers send no [DONE] after it.
        await self._end_stream(self.reader.ended or self.reader.dialect != Dialect.MESSAGES)
        if held and passes:
            yield bytes(held)

    async def _end_stream(self, complete: bool) -> None:
        if self._charging is None:
            await self.claim(self)
        await self._charge_once(complete)

    async def _parse(self, feed: Callable[[bytes], T], data: bytes) -> T:
        """Parse large data in a thread, because the event loop serves every job on the host."""
        if len(data) <= PIECE_SIZE:
            return feed(data)
        async with self.parsing:
            return await asyncio.to_thread(feed, data)

    def _feed_document(self, content: bytes) -> bool:
        if document := parse(content, MAX_NODES_IN_A_REPLY):
            self.feed(document)
        return bool(document)

    def _feed_reply(self, content: bytes) -> None:
        if has_too_many_nodes(content, MAX_NODES_IN_A_REPLY):
            self.reader.feed_unparsed(content)
        elif content.lstrip().startswith(b"["):  # Without `alt=sse`, Gemini streams a JSON array.
            wrapped = parse(b'{"chunks":%b}' % content, MAX_NODES_IN_A_REPLY + 1) or {}
            for chunk in objects(wrapped.get("chunks")):
                self.feed(chunk)
        elif not self._feed_document(content):  # Some streams lack the SSE content type.
            for event in EVENT_END.split(content, MAX_NODES):
                self._feed_event(event)

    def _feed_event(self, event: bytes) -> bool:
        """Read one event, and return whether to forward it to the job."""
        data = data_of(event)
        if data.strip() == b"[DONE]":
            self.reader.ended = True
        elif has_too_many_nodes(data, MAX_NODES_IN_A_REPLY):
            self.reader.feed_unparsed(data)
        elif document := parse(data, MAX_NODES_IN_A_REPLY):
            self.feed(document)
            # Code that reads `chunk.choices[0]` would fail on the chunk that has only the usage.
            return not (self.hides_usage and document.get("usage") and not document.get("choices"))
        return True

    async def _poll_until_done(self) -> None:
        """A prediction reports its duration when it ends, and the job may never poll for it."""
        failures = 0
        try:
            while self.reader.ids and not self._charged.is_set() and failures < _POLL_FAILURES:
                try:
                    await asyncio.wait_for(self._charged.wait(), _POLL_SECONDS)
                except TimeoutError:
                    failures = 0 if await self._poll() else failures + 1
        finally:
            if self.info.limited and self.reader.ids and not self.reader.ended:
                await self._cancel()

    async def _cancel(self) -> None:
        """Cancel the prediction: once it is no longer polled, it could exceed any limit."""
        with suppress(Refusal, OSError, MidwatchError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                response = await self.forward(self._prediction_request("POST", "/cancel"))
                await response.aclose()

    def _prediction_request(self, method: str, action: str = "") -> Request:
        path = f"/v1/predictions/{quote(self.reader.ids[0], safe='')}{action}"
        kept = [p for p in self.request.headers if p[0].lower() in {b"host", *KEY_HEADERS}]
        return replace(
            self.request, method=method, target=path.encode(), path=path, headers=kept, body=Body()
        )

    async def _poll(self) -> bool:
        try:
            response = await self.observe(await self.forward(self._prediction_request("GET")))
        except (Refusal, OSError):
            return False
        await response.aclose()
        return response.status < 300

    async def _charge_once(self, complete: bool) -> None:
        """Charge exactly once. The charge completes even if the caller is cancelled."""
        self._charging = self._charging or asyncio.ensure_future(self.charge(self, complete))
        await asyncio.shield(self._charging)
        self._charged.set()
