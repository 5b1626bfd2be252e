"""Serves the HTTP requests on one connection from the job."""

import asyncio
from collections.abc import AsyncIterator

from midwatch.gateway import wire
from midwatch.gateway.client_connection import ClientConnection, splice
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.dialer import Streams, write
from midwatch.gateway.messages import Body, Destination, Refusal, Response
from midwatch.gateway.model_socket import ModelSocket
from midwatch.gateway.request_handler import RequestHandler
from midwatch.gateway.requests import call_of, check_head, malformed, reply_to
from midwatch.gateway.session import AttemptSession
from midwatch.gateway.upstream import UPGRADE, UpstreamConnection
from midwatch.model.network.rules import Call
from midwatch.model.units import MiB

# A body up to this size is checked whole, so a server never sees any part of a refused one.
_READ_FIRST = MiB
_DRAIN_SECONDS = 30


class HttpConnection:
    def __init__(
        self,
        session: AttemptSession,
        client: ClientConnection,
        job: Streams,
        destination: Destination,
    ) -> None:
        self._session, self._client, self._destination = session, client, destination
        self._reader, self._writer = job
        self._incoming = wire.Incoming(self._reader, requests=True)
        tls = self._writer.get_extra_info("ssl_object")
        self._tls_name = session.authority.server_name(tls) if tls else None
        self._awaits_continue = self._replied = False

    async def run(self, refusal: Refusal | None) -> None:
        """Serve requests until either side is done. With a refusal, that is the only answer."""
        while True:
            self._client.set_timeout(self._session.limits.head_seconds)
            if self._incoming.pending:
                await asyncio.sleep(0)  # Pipelined requests must not starve the event loop.
            try:
                head = await self._incoming.head()
            except wire.Malformed as error:
                await self._session.refuse(Flow(Call(self._destination)), malformed(error))
                await self._reply(None, reply_to(malformed(error), None), keep=False)
                return
            if not await self._serve(head, refusal):
                return

    async def _serve(self, head: wire.Head, refused: Refusal | None) -> bool:
        """Answer one request, and return whether to keep the connection open."""
        session, client = self._session, self._client
        flow = Flow(call_of(head, self._destination))
        handler = RequestHandler(session, client, head, flow)
        self._awaits_continue = head.fields.get(b"expect", b"").lower() == b"100-continue"
        self._replied = False
        client.set_timeout(session.limits.idle_seconds)
        try:
            if refused:
                raise refused
            await session.prepare()
            check_head(head, self._destination, self._tls_name)
            await handler.check_policy()
            response = await handler.forward(await self._body(head), self._disconnected)
            try:
                session.decisions.record(flow, response.status)
                keep = await self._reply(head, response, keep=head.keep_alive)
                if response.status == 101 and handler.upstream and handler.socket_endpoint:
                    socket = ModelSocket(session, client, flow, handler.socket_endpoint)
                    # The socket closes the server's side, once it has read every reply.
                    close, response = response.aclose, Response(response.status, [])
                    job = (self._reader, self._writer)
                    await socket.relay(job, self._incoming.leftover, handler.upstream, close)
                elif response.status == 101 and handler.upstream:
                    await self._websocket(handler.upstream)
            except BaseException:
                self._writer.transport.abort()  # Abort first: `aclose` may wait for the meter.
                raise
            finally:
                client.flow, client.streaming = None, False
                await response.aclose()
        except Refusal as refusal:
            client.flow = None
            await session.refuse(flow, refusal)
            if self._replied:
                raise ConnectionAbortedError from None
            keep = head.keep_alive and not refused and refusal.reason != "malformed"
            keep = await self._reply(head, reply_to(refusal, head), keep=keep)
        except asyncio.CancelledError:
            if client.task and client.refusal and not self._replied and not client.task.uncancel():
                client.set_timeout(1)
                session.decisions.record(flow, client.refusal.status, client.refusal)
                await self._reply(head, reply_to(client.refusal, head), keep=False)
                return False
            raise
        finally:
            client.flow = None
            handler.close()
            if flow.sent_at:
                session.decisions.record(flow, None)
        await self._drain()
        return keep

    def _disconnected(self) -> bool:
        return self._writer.is_closing() or self._reader.at_eof()

    async def _body(self, head: wire.Head) -> Body:
        whole = self._incoming.whole_body()
        if self._awaits_continue and whole is None:
            write(self._writer, b"HTTP/1.1 100 Continue\r\n\r\n")
        self._awaits_continue = False
        if whole is not None:
            return Body(whole)
        first = bytearray()
        checked = self._session.live_policy.policy.checks_leaks(self._destination.host)
        if checked or (head.length is not None and head.length <= _READ_FIRST):
            while len(first) <= _READ_FIRST and (piece := await self._piece()):
                first += piece
        if not self._incoming.in_body:
            return Body(bytes(first))
        return Body(self._pieces(bytes(first)), head.length)

    async def _pieces(self, first: bytes) -> AsyncIterator[bytes]:
        piece = first or await self._piece()
        while piece:
            yield piece
            piece = await self._piece()
            if flow := self._client.flow:
                await self._session.live_policy.confirm(flow)

    async def _piece(self) -> bytes:
        self._client.set_timeout(self._session.limits.idle_seconds)
        try:
            return await self._incoming.piece()
        except wire.Malformed as error:
            raise malformed(error) from None
        except (OSError, EOFError):
            raise malformed(wire.Malformed("The body was cut short")) from None

    async def _reply(self, head: wire.Head | None, response: Response, *, keep: bool) -> bool:
        body, old = response.body, head is not None and head.version == "1.0"
        bare = response.status in (101, 204, 304) or (head is not None and head.method == "HEAD")
        chunked = not bare and body.length is None and not old
        if bare:
            stated = response.header(b"content-length")
            hop_headers = b"Content-Length: %b\r\n" % stated if stated else b""
        else:
            hop_headers = wire.framing(body.length) if chunked or body.length is not None else b""
        # After a refused handshake or an unanswered `Expect`, the next bytes are ambiguous.
        keep = keep and not (old or self._awaits_continue or (head and head.websocket))
        if response.status == 101:
            hop_headers = UPGRADE
        elif not keep:
            hop_headers += b"Connection: close\r\n"
        line = b"HTTP/1.1 %d %b" % (response.status, response.phrase)
        start = wire.write_head(line, response.headers, hop_headers)
        self._replied = self._client.streaming = True
        write(self._writer, start if bare else start + (body.whole or b""))
        if not bare and body.whole is None:
            await self._stream(body, chunked)
        await self._writer.drain()
        self._client.streaming = False
        return keep

    async def _stream(self, body: Body, chunked: bool) -> None:
        async for piece in body:
            if piece:
                self._client.set_timeout(self._session.limits.idle_seconds)
                write(self._writer, wire.chunk(piece) if chunked else piece)
                await self._writer.drain()
        if chunked:
            write(self._writer, wire.LAST_CHUNK)

    async def _drain(self) -> None:
        """Read what is left of a body. Most clients see a reply only once they have sent it all."""
        if self._incoming.in_body and not self._awaits_continue:
            self._client.set_timeout(_DRAIN_SECONDS)
            try:
                while await self._incoming.piece():
                    pass
            except wire.Malformed:
                raise EOFError from None

    async def _websocket(self, upstream: UpstreamConnection) -> None:
        scrub = self._session.credentials.frame_filter(self._destination)
        early = upstream.incoming.leftover
        write(self._writer, scrub(early) if scrub else early)
        write(upstream.writer, self._incoming.leftover)
        job, server = (self._reader, self._writer), (upstream.reader, upstream.writer)
        watch = self._session.credentials.watch_frames()
        await splice(self._session, self._client, job, server, scrub, watch)
