"""An attempt's socket: taking its connections, and cutting those that may no longer be."""

import asyncio
import contextlib
import os
import socket
import ssl
import time
import traceback
from pathlib import Path

import structlog

from midwatch.gateway import wire
from midwatch.gateway.client_connection import ClientConnection
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.dialling import Streams
from midwatch.gateway.http_connection import HttpConnection
from midwatch.gateway.messages import PIECE, Destination, Refusal
from midwatch.gateway.session import AttemptSession
from midwatch.gateway.tunnel import tunnel
from midwatch.model.errors import Invalid, MidwatchError
from midwatch.model.network.hostnames import normal_host
from midwatch.model.network.lease import FRESHNESS
from midwatch.model.network.rules import Call
from midwatch.sandbox_image.network import greeting

log = structlog.get_logger()

_TLS_HANDSHAKE = b"\x16"
_ROUND = FRESHNESS / 3


def listen(path: Path) -> socket.socket:
    """Bind the path anew. By way of its folder's descriptor, as an address holds only 107 bytes."""
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        path.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        finally:
            os.close(folder)
        path.chmod(0o666)  # The folder decides who gets here.
        listener.listen(1024)
        listener.setblocking(False)
        on_failure.pop_all()
    return listener


class Listener:
    def __init__(self, post: AttemptSession, listener: socket.socket) -> None:
        self._post = post
        self._listener = listener
        self._links: set[ClientConnection] = set()
        self._room = asyncio.Semaphore(post.limits.connections)
        self._busy = asyncio.Event()
        self._tasks = [asyncio.create_task(self._accept()), asyncio.create_task(self._patrol())]

    async def close(self) -> None:
        # In two steps, as a task that is cancelled before it has started cleans nothing up.
        await _end(self._tasks)
        self._listener.close()
        await _end([link.task for link in self._links if link.task])

    async def _accept(self) -> None:
        while True:
            await self._room.acquire()
            await _readable(self._listener)
            try:
                sock, _ = self._listener.accept()
            except OSError:
                self._room.release()
                await asyncio.sleep(_ROUND)  # Out of descriptors, most likely.
                continue
            sock.setblocking(False)
            link = ClientConnection()
            link.allow(self._post.limits.head_seconds)
            link.task = asyncio.create_task(self._attend(link, sock))
            self._links.add(link)
            self._busy.set()

    async def _attend(self, link: ClientConnection, sock: socket.socket) -> None:
        try:
            with contextlib.suppress(EOFError):
                await self._converse(link, sock)
            if link.writer:
                link.allow(1 if link.cut_for else self._post.limits.head_seconds)
                link.writer.close()
                async with asyncio.timeout(link.deadline - time.monotonic()):
                    await link.writer.wait_closed()
        except (OSError, wire.Malformed):
            pass
        except Exception as error:
            # Not its message, which could quote the request.
            log.error("gateway.failed", error=type(error).__name__, at=_place(error))
        finally:
            if link.writer:
                link.writer.transport.abort()
            else:
                sock.close()
            self._links.discard(link)
            self._room.release()

    async def _converse(self, link: ClientConnection, sock: socket.socket) -> None:
        post = self._post
        try:
            size = greeting.length_after(await _receive(sock, greeting.PREFIX_SIZE))
            name, port, token = greeting.decode(await _receive(sock, size))
            host = normal_host(name)
        except (ValueError, Invalid):
            return
        refusal = None
        try:
            await post.prepare()
            post.permit.lease.present(token)
        except Refusal as error:
            refusal = error
        if not post.permit.policy.carries_http(host, port):
            flow = Flow(Call(Destination("tcp", host, port)))
            if refusal:
                await post.refuse(flow, refusal)
            else:
                await tunnel(post, link, await _streams(link, sock, None), flow)
            return
        await _readable(sock)
        secure = sock.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
        destination = Destination("https" if secure else "http", host, port)
        try:
            job = await _streams(link, sock, post.authority.context(host) if secure else None)
        except ssl.SSLError:
            # The client has told its user of a bad certificate. This tells the owner whose it was.
            distrust = Refusal(400, "client_tls", "The client did not trust the gateway.")
            await post.refuse(Flow(Call(destination)), distrust)
            return
        await HttpConnection(post, link, job, destination).run(refusal)

    async def _patrol(self) -> None:
        last = time.monotonic()
        while True:
            await self._busy.wait()
            await asyncio.sleep(_ROUND)
            now, links = time.monotonic(), list(self._links)
            if not links:
                self._busy.clear()
            await self._recheck([link for link in links if link.flow])
            for link in links:
                if self._post.permit.standing.held:
                    link.deadline += now - last  # A paused job cannot be blamed for its silence.
                hung_up = link.streaming and link.writer and link.writer.is_closing()
                if now > link.deadline or hung_up:
                    link.cut()
            last = now

    async def _recheck(self, links: list[ClientConnection]) -> None:
        permit, credentials = self._post.permit, self._post.credentials
        if not links:
            return
        # Records that are out of reach stop what goes out. What only comes in may go on.
        with contextlib.suppress(Refusal):
            await permit.refresh(_ROUND * 1.5)
        for link in links:
            try:
                if flow := link.flow:
                    permit.decide(flow)
                    if flow.secrets and flow.left_at:
                        valid = await credentials.still_valid(flow.secrets, flow.left_at)
                        if not valid and link.flow is flow:
                            link.cut(_secret_changed())
            except Refusal as refusal:
                link.cut(refusal)
            except MidwatchError:
                continue


async def _end(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _streams(
    link: ClientConnection, sock: socket.socket, tls: ssl.SSLContext | None
) -> Streams:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(PIECE)
    # With a callback the protocol knows that it is a server's, should TLS be started on it later.
    protocol = asyncio.StreamReaderProtocol(
        reader, lambda _, writer: setattr(link, "writer", writer)
    )
    await loop.connect_accepted_socket(lambda: protocol, sock, ssl=tls)
    assert link.writer is not None
    return reader, link.writer


async def _receive(sock: socket.socket, size: int) -> bytes:
    """Exactly this much, as what follows belongs to TLS."""
    data = b""
    while len(data) < size:
        try:
            more = sock.recv(size - len(data))
        except BlockingIOError:
            await _readable(sock)
            continue
        if not more:
            raise EOFError
        data += more
    return data


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock.fileno())


def _secret_changed() -> Refusal:
    return Refusal(403, "secret_revoked", "A secret in this request was just removed or replaced.")


def _place(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"
