"""One call to a model, read to its end whether or not the job still listens.

It is charged before the job gets the last of the reply, so that the job's next call meets the
budget with this one counted.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import quote

import structlog

from midwatch.gateway.credentials.decoding import uncompressed
from midwatch.gateway.credentials.replies import is_event_stream
from midwatch.gateway.credentials.swap import KEY_HEADERS
from midwatch.gateway.messages import PIECE, Body, Refusal, Request, Response
from midwatch.model.errors import MidwatchError
from midwatch.model.llm.calls import MAX_NODES, UsageReader, parse, too_dense
from midwatch.model.llm.prices import Asked
from midwatch.model.llm.providers import Dialect
from midwatch.model.units import MiB

LARGEST_DOCUMENT = 32 * MiB

_MAX_NODES_IN_A_REPLY = 2 * MAX_NODES  # It may echo the request.
_CANCEL_SECONDS = 5
_PIECES_AHEAD = 16
_POLL_SECONDS = 2
_POLL_FAILURES = 5
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)

T = TypeVar("T")

_log = structlog.get_logger()


@dataclass(eq=False)
class Call:
    request: Request
    forward: Callable[[Request], Awaitable[Response]]
    asked: Asked
    tally: UsageReader
    shared: bool
    charge: Callable[["Call", bool], Awaitable[None]]
    claim: Callable[["Call"], Awaitable[None]]
    parsing: asyncio.Lock  # The attempt's: it has one large document in memory at a time.
    limited: bool  # By a budget, or by a shared key's spend.
    hides_usage: bool = False  # The gateway asked for the usage, so the job does not expect it.
    _head: asyncio.Future[Response] = field(default_factory=asyncio.Future)
    _pieces: asyncio.Queue[bytes | Exception | None] = field(
        default_factory=lambda: asyncio.Queue(_PIECES_AHEAD)
    )
    _listening: bool = True
    _charging: asyncio.Future[None] | None = None
    _over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def abandoned(self) -> bool:
        return not self._listening

    async def reply(self) -> Response:
        try:
            return await self._head
        except asyncio.CancelledError:
            await self._hang_up()
            raise

    async def run(self) -> None:
        if self.abandoned:
            return
        try:
            response = await self.forward(self.request)
        except asyncio.CancelledError:
            await self._settle(complete=False)
            raise
        billable = 200 <= response.status < 300
        try:
            await self._relay(response, billable)
            if billable and self.tally.dialect == Dialect.PREDICTION:
                await self._follow()
        finally:
            if billable:
                await self._settle(complete=False)

    def fail(self, error: Exception) -> None:
        """Tell the job, unless it has had all of the reply."""
        if not self._head.done():
            self._head.set_exception(error)
        elif self._listening:
            self._listening = False
            if self._pieces.full():
                self._pieces.get_nowait()
            self._pieces.put_nowait(error)
        elif not isinstance(error, Refusal | OSError):
            _log.error("metering failed", exc_info=error)

    async def overhear(self, response: Response) -> Response:
        """Learn from an answer about this call's prediction, whoever asked."""
        try:
            response = uncompressed(response)
            content = await response.body.read(LARGEST_DOCUMENT)
            if response.status < 300 and content:
                await self._read(self._take_document, content)
                if self.tally.ended:
                    await self._settle(complete=True)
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
                body = Body(self._heard(), length)
                self._head.set_result(replace(response, body=body, aclose=self._hang_up))
            async for piece in pieces:
                if self._listening:
                    await self._pieces.put(piece)
            if self._listening:
                await self._pieces.put(None)
                self._listening = False
        finally:
            await response.aclose()

    async def _heard(self) -> AsyncIterator[bytes]:
        while (piece := await self._pieces.get()) is not None:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    async def _hang_up(self) -> None:
        self._listening = False
        while not self._pieces.empty():
            self._pieces.get_nowait()

    async def _document(self, body: Body) -> AsyncIterator[bytes]:
        content, last = bytearray(), b""
        async for piece in body:
            if last:
                yield last
            last = piece
            if len(content) <= LARGEST_DOCUMENT:
                content += piece
        await self._read(self._take_reply, bytes(content))
        await self.claim(self)
        if self.tally.ended or self.tally.dialect != Dialect.PREDICTION:
            await self._settle(complete=True)
        if last:
            yield last

    async def _events(self, body: Body) -> AsyncIterator[bytes]:
        held = bytearray()
        async for piece in body:
            searched = max(0, len(held) - 3)
            held += piece
            ready, start = [], 0
            for end in [match.end() for match in _EVENT_END.finditer(held, searched)]:
                if await self._read(self._take_event, event := bytes(held[start:end])):
                    ready.append(event)
                start = end
            del held[:start]
            if len(held) > LARGEST_DOCUMENT:
                ready.append(bytes(held))
                held.clear()
            if self.tally.ended:
                await self._end_stream(complete=True)
            if ready:
                yield b"".join(ready)
        passes = await self._read(self._take_event, bytes(held))
        # A chat stream's only count is its last word, and some servers send no [DONE] after it.
        await self._end_stream(self.tally.ended or self.tally.dialect != Dialect.MESSAGES)
        if held and passes:
            yield bytes(held)

    async def _end_stream(self, complete: bool) -> None:
        if self._charging is None:
            await self.claim(self)
        await self._settle(complete)

    async def _read(self, take: Callable[[bytes], T], data: bytes) -> T:
        """What is large is read off the loop, which serves every job of the host."""
        if len(data) <= PIECE:
            return take(data)
        async with self.parsing:
            return await asyncio.to_thread(take, data)

    def _take_document(self, content: bytes) -> bool:
        if document := parse(content, _MAX_NODES_IN_A_REPLY):
            self.tally.take(document)
        return bool(document)

    def _take_reply(self, content: bytes) -> None:
        if too_dense(content, _MAX_NODES_IN_A_REPLY):
            self.tally.take_unread(content)
        elif not self._take_document(content):  # Some servers stream without saying so.
            for event in _EVENT_END.split(content, MAX_NODES):
                self._take_event(event)

    def _take_event(self, event: bytes) -> bool:
        """Whether the job is to see it."""
        data = b"\n".join(_DATA.findall(event))
        if data.strip() == b"[DONE]":
            self.tally.ended = True
        elif too_dense(data, _MAX_NODES_IN_A_REPLY):
            self.tally.take_unread(data)
        elif document := parse(data, _MAX_NODES_IN_A_REPLY):
            self.tally.take(document)
            # Code that reads `chunk.choices[0]` would fail on the chunk that has only the usage.
            return not (self.hides_usage and document.get("usage") and not document.get("choices"))
        return True

    async def _follow(self) -> None:
        """A prediction tells its time when it ends, and the job need never ask."""
        failures = 0
        try:
            while self.tally.ids and not self._over.is_set() and failures < _POLL_FAILURES:
                try:
                    await asyncio.wait_for(self._over.wait(), _POLL_SECONDS)
                except TimeoutError:
                    failures = 0 if await self._poll() else failures + 1
        finally:
            if self.limited and self.tally.ids and not self.tally.ended:
                await self._cancel()

    async def _cancel(self) -> None:
        """Once nobody follows a prediction, it would run on past any limit."""
        with suppress(Refusal, OSError, MidwatchError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                response = await self.forward(self._about_prediction("POST", "/cancel"))
                await response.aclose()

    def _about_prediction(self, method: str, action: str = "") -> Request:
        path = f"/v1/predictions/{quote(self.tally.ids[0], safe='')}{action}"
        kept = [p for p in self.request.headers if p[0].lower() in {b"host", *KEY_HEADERS}]
        return replace(
            self.request, method=method, target=path.encode(), path=path, headers=kept, body=Body()
        )

    async def _poll(self) -> bool:
        try:
            response = await self.overhear(await self.forward(self._about_prediction("GET")))
        except (Refusal, OSError):
            return False
        await response.aclose()
        return response.status < 300

    async def _settle(self, complete: bool) -> None:
        """Once, and to its end, whoever asks and whoever is cancelled."""
        self._charging = self._charging or asyncio.ensure_future(self.charge(self, complete))
        await asyncio.shield(self._charging)
        self._over.set()
