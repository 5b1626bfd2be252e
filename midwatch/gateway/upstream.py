"""Sends requests upstream, over a connection pool that belongs to one attempt."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from midwatch.gateway import wire
from midwatch.gateway.dialer import Dialer, Reader, unreachable, write
from midwatch.gateway.messages import Body, Destination, Refusal, Request, Response

UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE"})
_IDLE_TIMEOUT = 30.0
# Many servers drop an idle connection after five seconds. A request that cannot be retried reuses
# only connections that have been idle for less.
_SAFE_IDLE = 4.0
_MAX_IDLE = 64

Counter = Callable[[int, int], None]  # Takes bytes sent and bytes received.


class UpstreamConnection:
    """One connection to a server."""

    def __init__(self, destination: Destination, reader: Reader, writer: asyncio.StreamWriter):
        self.destination = destination
        self.reader, self.writer = reader, writer
        self.incoming = wire.Incoming(reader, requests=False)
        self.idle_since = 0.0

    @property
    def reusable(self) -> bool:
        """Open, with no unread bytes, which would be mistaken for the next request's reply."""
        unread = self.incoming.pending or self.reader.arrived != self.incoming.received
        return not (unread or self.reader.at_eof() or self.writer.is_closing())


class Upstreams:
    def __init__(self, dialer: Dialer, count: Counter) -> None:
        self._dialer = dialer
        self.count = count
        self._idle: list[UpstreamConnection] = []
        self._open: set[UpstreamConnection] = set()

    async def send(
        self, request: Request, *, websocket: bool = False
    ) -> tuple[Response, UpstreamConnection]:
        """The response, and its connection, which after a 101 is the caller's to use."""
        idempotent = request.method in _IDEMPOTENT and request.body.whole is not None
        conn = self._reuse(request.destination, _IDLE_TIMEOUT if idempotent else _SAFE_IDLE)
        while True:
            may_retry = idempotent and conn is not None
            if conn is None:
                conn = UpstreamConnection(
                    request.destination, *await self._dialer.dial(request.destination)
                )
                self._open.add(conn)
            exchange = _Exchange(self, conn)
            try:
                return await exchange.start(request, websocket), conn
            except BaseException as error:
                await exchange.aclose()
                if not isinstance(error, OSError | EOFError | wire.Malformed):
                    raise
                if not may_retry or exchange.answered:
                    raise _broken_off(request.destination, error) from None
            conn = None

    def keep(self, conn: UpstreamConnection) -> None:
        conn.idle_since = time.monotonic()
        self._idle.append(conn)
        if len(self._idle) > _MAX_IDLE:
            self.drop(self._idle.pop(0))

    def drop(self, conn: UpstreamConnection) -> None:
        self._open.discard(conn)
        conn.writer.transport.abort()

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def drop_idle(self, withdrawn: Callable[[Destination], bool]) -> None:
        """Close pooled connections that have timed out or whose destination is now denied."""
        for conn in list(self._idle):
            if time.monotonic() - conn.idle_since > _IDLE_TIMEOUT or withdrawn(conn.destination):
                self._idle.remove(conn)
                self.drop(conn)

    def close(self) -> None:
        self._idle.clear()
        for conn in list(self._open):
            self.drop(conn)

    def _reuse(self, destination: Destination, within: float) -> UpstreamConnection | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index].destination == destination:
                conn = self._idle.pop(index)
                if conn.reusable and time.monotonic() - conn.idle_since < within:
                    return conn
                self.drop(conn)
        return None


class _Exchange:
    """One request and its response. Iterating it gives the body, and may be cancelled safely."""

    def __init__(self, upstreams: Upstreams, conn: UpstreamConnection) -> None:
        self._upstreams = upstreams
        self._conn = conn
        self._before = self._counted = conn.incoming.received
        self._upload: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._reusable = self._ends_at_close = self._closed = False

    @property
    def answered(self) -> bool:
        return self._conn.incoming.received > self._before

    async def start(self, request: Request, websocket: bool) -> Response:
        body, incoming = request.body, self._conn.incoming
        hop_headers = UPGRADE if websocket else b""
        if body.length != 0 or wire.is_framed(request.headers):
            hop_headers += wire.framing(body.length)
        line = b"%b %b HTTP/1.1" % (request.method.encode(), request.target)
        self._write(wire.write_head(line, request.headers, hop_headers) + (body.whole or b""))
        if body.whole is None:
            # Upload concurrently, because a server may reply before it has read the body.
            self._upload = asyncio.create_task(self._send_body(body))
        head = await self._final_head()
        if head.status == 101 and not (websocket and head.websocket):
            raise wire.Malformed("it changed to a protocol that was not asked for")
        if head.fields.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise wire.Malformed("it uses a transfer coding other than chunked")
        self._reusable = head.keep_alive and head.status != 101
        self._ends_at_close = not head.keep_alive and not wire.is_framed(head.headers)
        whole = incoming.whole_body()
        if whole is None and (request.method == "HEAD" or head.status in (204, 304)):
            self._reusable &= not incoming.pending
            incoming.reset()
            whole = b""
        content = Body(self, head.length) if whole is None else Body(whole)
        return Response(head.status, head.headers, content, self.aclose, head.text)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._closed:  # Another request may have reused the connection by now.
            raise StopAsyncIteration
        try:
            piece = await self._conn.incoming.piece()
        except (OSError, EOFError, wire.Malformed) as error:
            if self._failure or not (self._ends_at_close and isinstance(error, EOFError)):
                raise self._failure or _broken_off(self._conn.destination, error) from None
            piece = b""
        self._count()
        if not piece:
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._count()
        unfinished = self._upload is not None and self._upload.cancel()
        if self._reusable and not (unfinished or self._failure or self._conn.incoming.in_body):
            self._upstreams.keep(self._conn)
        else:
            self._upstreams.drop(self._conn)
        if self._upload and unfinished:
            await asyncio.wait([self._upload])

    async def _final_head(self) -> wire.Head:
        incoming = self._conn.incoming
        try:
            while (head := await incoming.head()).status < 200 and head.status != 101:
                incoming.whole_body()
                await asyncio.sleep(0)
        except (OSError, EOFError) as error:
            raise self._failure or error from None
        return head

    async def _send_body(self, body: Body) -> None:
        writer = self._conn.writer
        try:
            async for piece in body:
                if piece:
                    self._write(wire.chunk(piece) if body.length is None else piece)
                    await writer.drain()
            if body.length is None:
                self._write(wire.LAST_CHUNK)
        except OSError as error:
            self._failure = unreachable(self._conn.destination, error)
        except Exception as error:
            # Abort, so that the server does not treat a partial body as complete.
            self._failure = error
            writer.transport.abort()

    def _write(self, data: bytes) -> None:
        write(self._conn.writer, data)
        self._upstreams.count(len(data), 0)

    def _count(self) -> None:
        received = self._conn.incoming.received
        self._upstreams.count(0, received - self._counted)
        self._counted = received


def _broken_off(destination: Destination, error: Exception) -> Refusal:
    refusal = unreachable(destination, error)
    refusal.after_sending = True
    return refusal
