"""The process that reads the traces of a host's sandboxes.

It is separate from the worker for two reasons. gVisor never reconnects, so a reader that died with
the worker would leave the rest of each run unrecorded. And a job that floods it with system calls
should not slow the worker's threads. It exits once no worker or sandbox is connected.
"""

import ctypes
import json
import os
import selectors
import socket
import sys
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from midwatch.sandbox.trace import points
from midwatch.sandbox.trace.reads import ReadTracker
from midwatch.sandbox.trace.summary import TraceSummary

SINK, REQUESTS = "trace-1.sock", "notes-1.sock"  # The number is the request format's version.

_MAX_PACKET_BYTES = 512 * 1024
_BATCH_SIZE = 1024  # More than a socket buffers, so one batch reads all that was sent so far.
_MAX_ENDED = 256
_FIRST_CONNECTION_TIMEOUT = 10


class _Reader:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._live: dict[socket.socket, TraceSummary] = {}
        self._ended: list[TraceSummary] = []
        self._every_call = False
        self._buffer = memoryview(bytearray(_MAX_PACKET_BYTES))
        for name, kind in ((SINK, socket.SOCK_SEQPACKET), (REQUESTS, socket.SOCK_STREAM)):
            Path(name).unlink(missing_ok=True)
            listener = socket.socket(socket.AF_UNIX, kind)
            listener.bind(name)
            listener.listen(128)
            self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def serve(self) -> None:
        self._poll(_FIRST_CONNECTION_TIMEOUT)
        while len(self._selector.get_map()) > 2:
            self._poll(None)
            time.sleep(0.002)  # Waking for each packet would cost more than reading it.

    def _poll(self, timeout: float | None) -> None:
        for key, _ in self._selector.select(timeout):
            key.data(key.fileobj)

    def _accept(self, listener: socket.socket) -> None:
        client, _ = listener.accept()
        if listener.type == socket.SOCK_STREAM:
            client.settimeout(10)
            self._selector.register(client, selectors.EVENT_READ, partial(self._serve, bytearray()))
        else:
            client.setblocking(False)
            self._selector.register(client, selectors.EVENT_READ, self._handshake)

    def _handshake(self, sandbox: socket.socket) -> None:
        with suppress(OSError):
            sandbox.recv(1024)
            sandbox.send(points.HANDSHAKE)
        self._live[sandbox] = TraceSummary(_call_name if self._every_call else None)
        self._selector.modify(sandbox, selectors.EVENT_READ, self._read)

    def _read(self, sandbox: socket.socket) -> None:
        if (summary := self._live.get(sandbox)) is None:
            return
        try:
            for _ in range(_BATCH_SIZE):
                if not (size := sandbox.recv_into(self._buffer)):
                    raise ConnectionResetError
                summary.add_packet(bytes(self._buffer[:size]))
        except BlockingIOError:
            pass
        except OSError:
            # Keep the summary: an OOM-killed sandbox ends before its worker's last request.
            self._ended = [*self._ended[-_MAX_ENDED:], self._live.pop(sandbox)]
            summary.reads = ReadTracker()  # Its files are gone, so nobody asks for these.
            self._drop(sandbox)

    def _serve(self, request: bytearray, worker: socket.socket) -> None:
        try:
            if not (more := worker.recv(4096)):
                raise ConnectionResetError
            request += more
            if request.endswith(b"\n"):
                worker.sendall(json.dumps(self._answer(**json.loads(request))).encode() + b"\n")
                request.clear()
        except OSError:
            self._drop(worker)

    def _answer(self, verb: str, container: str = "", count: int = 0, level: str = "") -> Any:
        if verb == "hello":
            self._every_call = level == "all"
            return []
        for sandbox, summary in list(self._live.items()):
            if summary.container in (container, ""):
                self._read(sandbox)
        if verb == "reads":
            return self._reads(container)
        for summary in (*self._live.values(), *self._ended):
            if summary.container == container:
                if verb == "conclude":
                    summary.add_totals()
                del summary.entries[:count]
                return summary.entries
        return None

    def _reads(self, container: str) -> dict[str, Any] | None:
        for summary in self._live.values():
            if summary.container == container:
                cleared = [path.decode("latin-1") for path in summary.reads.cleared()]
                return {"cleared": cleared, "complete": summary.is_complete}
        return None

    def _drop(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        client.close()


@cache
def _call_name(number: int) -> str:
    with suppress(OSError):  # Docker needs this library, so it is seldom missing.
        resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_num_arch
        resolve.restype = ctypes.c_char_p
        if name := resolve(0, number):
            return str(name.decode())
    return f"syscall_{number}"


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    reader = _Reader()
    if not os.fork():  # The parent's exit tells the worker that the sockets are listening.
        os.setsid()
        reader.serve()
