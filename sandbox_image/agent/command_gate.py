"""The command gate inside the sandbox. It stops a careless job; a determined one can bypass it.

Each gated program gets a shim at the front of PATH, which asks this server before it runs the real
program. No other program is affected.
"""

import socket
import threading
from contextlib import suppress

from midwatch.sandbox_image.agent import commands, pipes, shims
from midwatch.sandbox_image.agent.events import Events
from midwatch.sandbox_image.protocol import Start

_MAX_WAITING = 32
_MAX_REQUEST_BYTES = 4 * 1024 * 1024
_MAX_DETAIL_LENGTH = 2000


class CommandGate:
    def __init__(self, start: Start, events: Events, environment: dict[str, str]) -> None:
        self._start = start
        self._events = events
        self._slots = threading.Semaphore(_MAX_WAITING)
        self.environment = environment
        if start.gates or start.commands:
            listener = socket.create_server(shims.ADDRESS)
            self.environment = shims.install(start, environment)
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def check_job_command(self, argv: list[str]) -> str:
        """Why the job's own command is denied, or "". A program named by path has no shim."""
        return self._refusal(0, 1, "command", argv) if "/" in argv[0] else ""

    def _accept(self, listener: socket.socket) -> None:
        while self._slots.acquire():
            threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """Answer one shim. An empty reply line allows the command; any other is the refusal.

        The request is NUL-terminated fields: argc, pid, output descriptor, origin, then argv.
        """
        with connection, suppress(OSError, ValueError, IndexError):
            request = b""
            while len(request) < _MAX_REQUEST_BYTES and (more := connection.recv(65536)):
                request += more
                count, *fields = request.decode(errors="replace").split("\0")
                if len(fields) > int(count) + 3:
                    pid, output, origin, *argv = fields[:-1]
                    refusal = self._refusal(int(pid), int(output), origin, argv)
                    connection.sendall(" ".join(refusal.split()).encode() + b"\n")
                    break
        self._slots.release()

    def _refusal(self, pid: int, output: int, origin: str, argv: list[str]) -> str:
        """`origin` is "pip" for a request from the hook in Python, and otherwise "command"."""
        gates, detail = self._start.gates, commands.command_line(argv)[:_MAX_DETAIL_LENGTH]
        program = commands.name(argv[0])
        asks: list[tuple[str, str, list[str]]] = []
        if origin != "pip" and (patterns := commands.matching(argv, self._start.commands)):
            asks.append(("command", detail, patterns))
        from_installer = origin == "pip" or (pid and program in commands.INSTALLERS)
        if "install" in gates and from_installer and commands.installs(argv):
            asks.append(("install", detail, []))
        downloads = "pipe_to_shell" in gates and pid and program in commands.DOWNLOADERS
        if downloads and (shell := pipes.shell_fed_by(pid, output, argv)):
            asks.append(("pipe_to_shell", f"{detail} | {shell[:200]}", []))
        for ask in asks:
            if not (answer := self._events.ask(*ask)).allowed:
                return answer.message or f"A gate denied `{ask[1]}`."
        return ""
