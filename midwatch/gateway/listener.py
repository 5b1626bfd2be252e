"""An attempt's socket: accepts connections, and closes those that time out or are denied."""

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
from midwatch.gateway.dialer import Streams
from midwatch.gateway.http_connection import HttpConnection
from midwatch.gateway.messages import PIECE_SIZE, Destination, Refusal
from midwatch.gateway.session import AttemptSession
from midwatch.gateway.tunnel import tunnel
from midwatch.model.errors import Invalid, MidwatchError
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.network.hostnames import normal_host
from midwatch.model.network.rules import Call
from midwatch.sandbox_image.network import preamble

log = structlog.get_logger()

_TLS_HANDSHAKE = b"\x16"
_CHECK_SECONDS = FRESHNESS / 3


def listen(path: Path) -> socket.socket:
    """Bind the path through its folder's descriptor, as a socket address holds only 107 bytes."""
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        path.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        finally:
            os.close(folder)
        path.chmod(0o666)  # The folder's permissions control access.
        listener.listen(1024)
        listener.setblocking(False)
        on_failure.pop_all()
    return listener


class Listener:
    def __init__(self, session: AttemptSession, listener: socket.socket) -> None:
        self._session = session
        self._listener = listener
        self._clients: set[ClientConnection] = set()
        self._capacity = asyncio.Semaphore(session.limits.connections)
        self._busy = asyncio.Event()
        self._tasks = [asyncio.create_task(self._accept()), asyncio.create_task(self._monitor())]

    async def close(self) -> None:
        # In two steps, as a task that is cancelled before it has started cleans nothing up.
        await _cancel_all(self._tasks)
        self._listener.close()
        await _cancel_all([client.task for client in self._clients if client.task])

    async def _accept(self) -> None:
        while True:
            await self._capacity.acquire()
            await _readable(self._listener)
            try:
                sock, _ = self._listener.accept()
            except OSError:
                self._capacity.release()
                await asyncio.sleep(_CHECK_SECONDS)  # Out of descriptors, most likely.
                continue
            sock.setblocking(False)
            client = ClientConnection()
            client.set_timeout(self._session.limits.head_seconds)
            client.task = asyncio.create_task(self._handle(client, sock))
            self._clients.add(client)
            self._busy.set()

    async def _handle(self, client: ClientConnection, sock: socket.socket) -> None:
        try:
            with contextlib.suppress(EOFError):
                await self._dispatch(client, sock)
            if client.writer:
                client.set_timeout(1 if client.refusal else self._session.limits.head_seconds)
                client.writer.close()
                async with asyncio.timeout(client.deadline - time.monotonic()):
                    await client.writer.wait_closed()
        except (OSError, wire.Malformed):
            pass
        except Exception as error:
            # The message is not logged, because it could quote the request.
            log.error("gateway.failed", error=type(error).__name__, at=_location(error))
        finally:
            if client.writer:
                client.writer.transport.abort()
            else:
                sock.close()
            self._clients.discard(client)
            self._capacity.release()

    async def _dispatch(self, client: ClientConnection, sock: socket.socket) -> None:
        session = self._session
        try:
            size = preamble.length_after(await _receive(sock, preamble.PREFIX_SIZE))
            name, port, token = preamble.decode(await _receive(sock, size))
            host = normal_host(name)
        except (ValueError, Invalid):
            return
        refusal = None
        try:
            await session.prepare()
            session.live_policy.lease.present(token)
        except Refusal as error:
            refusal = error
        if session.live_policy.policy.carries_http(host, port):
            await _readable(sock)
            secure = sock.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
            destination = Destination("https" if secure else "http", host, port)
        else:
            destination = Destination("tcp", host, port)
            if refusal:
                await session.refuse(Flow(Call(destination)), refusal)
                return
            secure = session.credentials.starts_with_tls(destination)
        try:
            job = await _streams(client, sock, session.authority.context(host) if secure else None)
        except ssl.SSLError:
            # The client reports only a bad certificate. The denial shows that it was the gateway's.
            distrust = Refusal(400, "client_tls", "The client did not trust the gateway.")
            await session.refuse(Flow(Call(destination)), distrust)
            return
        if destination.scheme == "tcp":
            await tunnel(session, client, job, Flow(Call(destination)))
        else:
            await HttpConnection(session, client, job, destination).run(refusal)

    async def _monitor(self) -> None:
        last = time.monotonic()
        while True:
            await self._busy.wait()
            await asyncio.sleep(_CHECK_SECONDS)
            now, clients = time.monotonic(), list(self._clients)
            if not clients:
                self._busy.clear()
            await self._recheck([client for client in clients if client.flow])
            for client in clients:
                if self._session.live_policy.state.paused:
                    client.deadline += now - last  # Paused time does not count as idle time.
                hung_up = client.streaming and client.writer and client.writer.is_closing()
                if now > client.deadline or hung_up:
                    client.cancel()
            last = now

    async def _recheck(self, clients: list[ClientConnection]) -> None:
        live_policy, credentials = self._session.live_policy, self._session.credentials
        if not clients:
            return
        # If the database is unreachable, sending is refused elsewhere; downloads may continue.
        with contextlib.suppress(Refusal):
            await live_policy.refresh(_CHECK_SECONDS * 1.5)
        for client in clients:
            try:
                if flow := client.flow:
                    live_policy.decide(flow)
                    if flow.secrets and flow.sent_at:
                        valid = await credentials.still_valid(flow.secrets, flow.sent_at)
                        if not valid and client.flow is flow:
                            client.cancel(_secret_changed())
            except Refusal as refusal:
                client.cancel(refusal)
            except MidwatchError:
                continue


async def _cancel_all(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _streams(
    client: ClientConnection, sock: socket.socket, tls: ssl.SSLContext | None
) -> Streams:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(PIECE_SIZE)
    # The callback marks the protocol as server-side, which a later `start_tls` needs.
    protocol = asyncio.StreamReaderProtocol(
        reader, lambda _, writer: setattr(client, "writer", writer)
    )
    await loop.connect_accepted_socket(lambda: protocol, sock, ssl=tls)
    assert client.writer is not None
    return reader, client.writer


async def _receive(sock: socket.socket, size: int) -> bytes:
    """Read exactly `size` bytes, because what follows belongs to TLS."""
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


def _location(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"
