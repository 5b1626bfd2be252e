"""Copies between pairs of sockets on one thread. System calls are expensive under gVisor."""

import select
import socket
import struct
from collections.abc import Callable

_BUFFER_SIZE = 256 * 1024
_RESET = struct.pack("ii", 1, 0)


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[int, Callable[[], None]]] = {}
        self.buffer = memoryview(bytearray(_BUFFER_SIZE))

    def watch(self, sock: socket.socket, events: int, ready: Callable[[], None]) -> None:
        """Call `ready` on these events from now on; with none, forget the socket."""
        fd = sock.fileno()
        before = self._watched[fd][0] if fd in self._watched else 0
        if events == before:
            return
        if not events:
            del self._watched[fd]
            self._epoll.unregister(fd)
            return
        self._watched[fd] = events, ready
        (self._epoll.modify if before else self._epoll.register)(fd, events)

    def poll(self, timeout: float | None) -> None:
        for fd, _ in self._epoll.poll(timeout):
            if watched := self._watched.get(fd):
                watched[1]()


class End:
    """One of two joined sockets. It is read only while its peer has nothing left to write."""

    peer: "End"

    def __init__(self, poller: Poller, sock: socket.socket, unsent: bytes = b"") -> None:
        self._poller = poller
        self._sock = sock
        self._unsent = unsent
        self._eof = False

    def _ready(self) -> None:
        try:
            if self._unsent:
                self._send(self._unsent)
            if not self._eof and not self.peer._unsent:
                self._receive()
        except OSError:
            # Send a reset, so that the job cannot mistake a truncated stream for a complete one.
            for end in (self, self.peer):
                end._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            self._close()
            return
        if self._eof and self.peer._eof:
            self._close()
        else:
            self.watch()

    def watch(self) -> None:
        for end in (self, self.peer):
            reading = 0 if end._eof or end.peer._unsent else select.EPOLLIN
            writing = select.EPOLLOUT if end._unsent else 0
            self._poller.watch(end._sock, reading | writing, end._ready)

    def _receive(self) -> None:
        try:
            size = self._sock.recv_into(self._poller.buffer)
        except BlockingIOError:
            return
        if size:
            self.peer._send(self._poller.buffer[:size])
        else:
            self._eof = True
            if not self.peer._eof:
                self.peer._sock.shutdown(socket.SHUT_WR)

    def _send(self, data: bytes | memoryview) -> None:
        try:
            sent = self._sock.send(data)
        except BlockingIOError:
            sent = 0
        except BrokenPipeError:
            # This side stopped reading, but what it already sent (a refusal, say) must arrive.
            sent = len(data)
            self.peer._eof = True
        self._unsent = bytes(data[sent:])

    def _close(self) -> None:
        for end in (self, self.peer):
            self._poller.watch(end._sock, 0, end._ready)
            end._sock.close()


def join(poller: Poller, job: socket.socket, gateway: socket.socket, preamble: bytes) -> None:
    near, far = End(poller, job), End(poller, gateway, preamble)
    near.peer, far.peer = far, near
    near.watch()
