"""The worker's side of tracing: configures gVisor, and fetches entries from the reader process."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from midwatch.home import write_private
from midwatch.model.errors import Unavailable
from midwatch.model.files.read_first import Reads
from midwatch.sandbox.trace import points, reader
from midwatch.sandbox.trace.summary import TraceEntry


class Tracer:
    def __init__(self, level: str, folder: Path) -> None:
        self._level = level
        self._folder = folder
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None

    def check(self, trace_file: Path | None) -> None:
        """`trace_file` is where runsc reads what to trace, as each sandbox starts."""
        if trace_file is None and self._level != "off":
            raise Unavailable(
                "runsc is registered without --pod-init-config, so no system call would be "
                "recorded; register it as docs/sandbox.md says, or set MIDWATCH_TRACE=off."
            )
        if trace_file and not os.access(trace_file.parent, os.W_OK):
            raise Unavailable(
                f"The worker cannot write {trace_file}, which tells gVisor what to trace; make "
                "that file's folder, and give it to the worker's user."
            )

    def prepare(self, trace_file: Path) -> None:
        """Write the trace config for the next sandbox, and make sure that the reader is running."""
        wanted = json.dumps(points.session(self._level, str(self._folder / reader.SINK))).encode()
        if not os.access(trace_file, os.R_OK) or trace_file.read_bytes() != wanted:
            write_private(trace_file, wanted)
        if self._level != "off" and self._request(verb="hello", level=self._level) is None:
            raise Unavailable(
                "The system call reader did not start; run `midwatch doctor`, or set "
                "MIDWATCH_TRACE=off."
            )

    def entries(
        self, container: str, *, stored: int = 0, last: bool = False
    ) -> list[TraceEntry] | None:
        """Drop the first `stored` entries and return the rest. None if there is no trace."""
        if self._level == "off":
            return None
        verb = "conclude" if last else "read"
        entries = self._request(verb=verb, container=container, count=stored)
        return None if entries is None else [(kind, detail) for kind, detail in entries]

    def reads(self, container: str) -> Reads | None:
        """None if there is no trace."""
        answer = None if self._level == "off" else self._request(verb="reads", container=container)
        if not isinstance(answer, dict):  # A reader that an older release started gives a list.
            return None
        return Reads({path.encode("latin-1") for path in answer["cleared"]}, answer["complete"])

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _request(self, **request: object) -> Any:
        with self._lock:
            for _ in range(3):
                with suppress(OSError, ValueError, subprocess.SubprocessError):
                    self._connection = self._connection or self._connect()
                    self._connection.sendall(json.dumps(request).encode() + b"\n")
                    with self._connection.makefile("rb") as answer:
                        return json.loads(answer.readline())
                self._disconnect()
        return None

    def _connect(self) -> socket.socket:
        connection, path = socket.socket(socket.AF_UNIX), str(self._folder / reader.REQUESTS)
        try:
            if connection.connect_ex(path):
                command = [sys.executable, "-P", "-m", reader.__name__, str(self._folder)]
                devnull = subprocess.DEVNULL
                subprocess.run(command, stdin=devnull, stdout=devnull, stderr=devnull, timeout=60)
                connection.connect(path)
        except BaseException:
            connection.close()
            raise
        connection.settimeout(30)
        return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
