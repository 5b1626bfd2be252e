"""The process that reads the traces of a host's sandboxes.

It stands apart from the worker for two reasons. gVisor never redials, so a reader that died with
the worker would leave the rest of each run unrecorded. And a job that makes calls as fast as it
can should cost the worker's own threads nothing. It ends once no worker or sandbox is connected.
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
from midwatch.sandbox.trace.summary import TraceSummary

SINK, QUESTIONS = "trace-1.sock", "notes-1.sock"  # The number is that of the format of questions.

_LARGEST_PACKET = 512 * 1024
_TURN = 1024  # More packets than a socket holds, so one turn reads all that was sent before it.
_ENDED_KEPT = 256
_FIRST_CALLER_WITHIN = 10


class _Reader:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._live: dict[socket.socket, TraceSummary] = {}
        self._ended: list[TraceSummary] = []
        self._every_call = False
        self._buffer = memoryview(bytearray(_LARGEST_PACKET))
        for name, kind in ((SINK, socket.SOCK_SEQPACKET), (QUESTIONS, socket.SOCK_STREAM)):
            Path(name).unlink(missing_ok=True)
            listener = socket.socket(socket.AF_UNIX, kind)
            listener.bind(name)
            listener.listen(128)
            self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def serve(self) -> None:
        self._turn(_FIRST_CALLER_WITHIN)
        while len(self._selector.get_map()) > 2:
            self._turn(None)
            time.sleep(0.002)  # Waking for each packet would cost more than reading it.

    def _turn(self, timeout: float | None) -> None:
        for key, _ in self._selector.select(timeout):
            key.data(key.fileobj)

    def _accept(self, listener: socket.socket) -> None:
        caller, _ = listener.accept()
        if listener.type == socket.SOCK_STREAM:
            caller.settimeout(10)
            self._selector.register(caller, selectors.EVENT_READ, partial(self._ask, bytearray()))
        else:
            caller.setblocking(False)
            self._selector.register(caller, selectors.EVENT_READ, self._greet)

    def _greet(self, sandbox: socket.socket) -> None:
        with suppress(OSError):
            sandbox.recv(1024)
            sandbox.send(points.HANDSHAKE)
        self._live[sandbox] = TraceSummary(_call_name if self._every_call else None)
        self._selector.modify(sandbox, selectors.EVENT_READ, self._read)

    def _read(self, sandbox: socket.socket) -> None:
        if (story := self._live.get(sandbox)) is None:
            return
        try:
            for _ in range(_TURN):
                if not (size := sandbox.recv_into(self._buffer)):
                    raise ConnectionResetError
                story.hear(bytes(self._buffer[:size]))
        except BlockingIOError:
            pass
        except OSError:
            # A sandbox that ran out of memory has ended before its worker asks for the last time.
            self._ended = [*self._ended[-_ENDED_KEPT:], self._live.pop(sandbox)]
            self._drop(sandbox)

    def _ask(self, heard: bytearray, worker: socket.socket) -> None:
        try:
            if not (more := worker.recv(4096)):
                raise ConnectionResetError
            heard += more
            if heard.endswith(b"\n"):
                worker.sendall(json.dumps(self._answer(**json.loads(heard))).encode() + b"\n")
                heard.clear()
        except OSError:
            self._drop(worker)

    def _answer(self, verb: str, container: str = "", count: int = 0, level: str = "") -> Any:
        if verb == "hello":
            self._every_call = level == "all"
            return []
        for sandbox, story in list(self._live.items()):
            if story.container in (container, ""):
                self._read(sandbox)
        for story in (*self._live.values(), *self._ended):
            if story.container == container:
                if verb == "conclude":
                    story.conclude()
                del story.notes[:count]
                return story.notes
        return None

    def _drop(self, caller: socket.socket) -> None:
        self._selector.unregister(caller)
        caller.close()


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
    if not os.fork():  # The parent's end tells the worker that the sockets are there.
        os.setsid()
        reader.serve()
