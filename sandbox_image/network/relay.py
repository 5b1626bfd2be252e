"""Takes the job's connections on loopback, and hands each to the gateway."""

import contextlib
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from midwatch.sandbox_image.network.names import OWN_ADDRESS, PREFIX_LENGTH, Names
from midwatch.sandbox_image.network.pipes import Poller, join
from midwatch.sandbox_image.network.preamble import Preamble

_CONNECT_TIMEOUT = 120.0  # Seconds. Covers a worker restart, so the job sees only a delay.
_RECONNECT_INTERVAL = 0.05


class _Client(NamedTuple):
    sock: socket.socket
    host: str
    port: int
    since: float


class Network:
    def __init__(self, gateway_socket: str, token: Callable[[], str]) -> None:
        self._gateway_socket = gateway_socket
        self._token = token
        self._names = Names()
        self._poller = Poller()
        self._ports: set[int] = set()
        self._waiting: deque[_Client] = deque()
        self._resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._resolver.bind(("127.0.0.1", 53))
        self._poller.watch(self._resolver, select.EPOLLIN, self._resolve)

    def listen(self, ports: Iterable[int]) -> None:
        for port in set(ports) - self._ports:
            # This accepts on every loopback address. The destination address identifies the host.
            listener = socket.create_server(("0.0.0.0", port), backlog=1024)
            listener.setblocking(False)
            self._poller.watch(listener, select.EPOLLIN, partial(self._accept, listener))
            self._ports.add(port)

    def serve(self) -> None:
        while True:
            self._poller.poll(_RECONNECT_INTERVAL if self._waiting else None)
            while self._waiting and self._forward(self._waiting[0]):
                self._waiting.popleft()

    def _resolve(self) -> None:
        with contextlib.suppress(OSError):
            query, sender = self._resolver.recvfrom(4096)
            if reply := self._names.answer(query):
                self._resolver.sendto(reply, sender)

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
            address, port = sock.getsockname()
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:
            time.sleep(0.001)  # Out of descriptors, most likely: the listener stays ready.
            return
        if host := self._names.name_at(address):
            self._waiting.append(_Client(sock, host, port, time.monotonic()))
        else:
            sock.close()

    def _forward(self, client: _Client) -> bool:
        """Connect a client to the gateway. False if the gateway is down or busy: retry later."""
        gateway = None
        try:
            gateway = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            gateway.connect(self._gateway_socket)
        except OSError:
            if gateway:
                gateway.close()
            if time.monotonic() - client.since < _CONNECT_TIMEOUT:
                return False
            client.sock.close()
        else:
            preamble = Preamble(client.host, client.port, self._token())
            join(self._poller, client.sock, gateway, preamble.encode())
        return True


def start(gateway_socket: str, token: Callable[[], str]) -> Network:
    _add_addresses_to_loopback()
    network = Network(gateway_socket, token)
    threading.Thread(target=network.serve, name="network", daemon=True).start()
    return network


def _add_addresses_to_loopback() -> None:
    """Make the resolver's addresses local.

    This also tells glibc that there is IPv4. With only 127.0.0.1, it fails some lookups unasked.
    """
    new_address, request_to_create, local, loopback = 20, 0x401, 2, 1  # From rtnetlink(7).
    message = struct.pack("BBBBI", socket.AF_INET, PREFIX_LENGTH, 0, 0, loopback)
    message += struct.pack("HH4s", 8, local, OWN_ADDRESS)
    header = struct.pack("IHHII", 16 + len(message), new_address, request_to_create, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + message)
