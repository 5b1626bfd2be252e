"""Gates inside the sandbox. They stop a careless job; a determined one can walk around them.

A program that a gate is about gets a stand-in at the front of PATH, which asks here before it runs
the real one. No other program is touched.
"""

import socket
import threading
from contextlib import suppress

from midwatch.sandbox_image.agent import commands, pipes, standins
from midwatch.sandbox_image.agent.events import Events
from midwatch.sandbox_image.protocol import Start

_MAX_WAITING = 32
_LONGEST_QUESTION = 4 * 1024 * 1024
_LONGEST_DETAIL = 2000


class Gatekeeper:
    def __init__(self, start: Start, events: Events, environment: dict[str, str]) -> None:
        self._start = start
        self._events = events
        self._room = threading.Semaphore(_MAX_WAITING)
        self.environment = environment
        if start.gates or start.commands:
            listener = socket.create_server(standins.ADDRESS)
            self.environment = standins.install(start, environment)
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def refuses(self, argv: list[str]) -> str:
        """For the job's own command, if that names its program by a path and so has no stand-in."""
        return self._refusal(0, 1, "command", argv) if "/" in argv[0] else ""

    def _accept(self, listener: socket.socket) -> None:
        while self._room.acquire():
            threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """The question is a count, who asks, and that many words, each ended by NUL.

        An empty line is a yes.
        """
        with connection, suppress(OSError, ValueError, IndexError):
            question = b""
            while len(question) < _LONGEST_QUESTION and (more := connection.recv(65536)):
                question += more
                count, *words = question.decode(errors="replace").split("\0")
                if len(words) > int(count) + 3:
                    pid, output, origin, *argv = words[:-1]
                    refusal = self._refusal(int(pid), int(output), origin, argv)
                    connection.sendall(" ".join(refusal.split()).encode() + b"\n")
                    break
        self._room.release()

    def _refusal(self, pid: int, output: int, origin: str, argv: list[str]) -> str:
        """`origin` is "pip" for a question from inside Python, and otherwise "command"."""
        gates, detail = self._start.gates, commands.line(argv)[:_LONGEST_DETAIL]
        program = commands.name(argv[0])
        questions: list[tuple[str, str, list[str]]] = []
        if origin != "pip" and (patterns := commands.matching(argv, self._start.commands)):
            questions.append(("command", detail, patterns))
        own = origin == "pip" or (pid and program in commands.INSTALLERS)
        if "install" in gates and own and commands.installs(argv):
            questions.append(("install", detail, []))
        downloads = "pipe_to_shell" in gates and pid and program in commands.DOWNLOADERS
        if downloads and (shell := pipes.shell_fed_by(pid, output, argv)):
            questions.append(("pipe_to_shell", f"{detail} | {shell[:200]}", []))
        for question in questions:
            if not (answer := self._events.ask(*question)).allowed:
                return answer.message or f"A gate denied `{question[1]}`."
        return ""
