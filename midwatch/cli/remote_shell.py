"""Connects this terminal to the shell of `try --shell`."""

import os
import select
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING

from midwatch.cli import questions
from midwatch.cli.framework import Invocation, say
from midwatch.cli.live_output import reporting_waits
from midwatch.model.errors import Conflict, Invalid, Unavailable
from midwatch.model.runs.run import GateView
from midwatch.model.text.terminal_filter import TerminalFilter
from midwatch.threads import in_thread

if TYPE_CHECKING:
    from midwatch.model.runs.tries import Shell

_POLL_SECONDS = 0.05
_MAX_INPUT = 32 * 1024
_DETACH = b"\x1d"  # Ctrl-], as in telnet.
# Undoes what a program may have left on: colours, a hidden cursor, mouse reports, bracketed paste.
_RESET = "\x1b[m\x1b[?25h\x1b[?1000;1002;1003;1004;1006;2004l"


def describe_terminal(cli: Invocation) -> "Shell":
    if sys.platform == "win32" or not (cli.interactive and sys.stdout.isatty()):
        raise Invalid("--shell needs a Unix terminal and no --json; run it in one, or in WSL.")
    # An image has few terminal descriptions, and nearly every terminal understands this one.
    term = "dumb" if os.environ.get("TERM") == "dumb" else "xterm-256color"
    rows, columns = _size()
    return {"term": term, "rows": rows, "columns": columns}


def attach(cli: Invocation, run: str) -> None:
    """Returns when the run is over."""
    with reporting_waits(cli, run):
        while not (record := cli.client.runs.wait(run, 0.1))["started_at"]:
            if record["finished_at"]:
                return
    say('This is the sandbox. `eval "$MIDWATCH_COMMAND"` runs the task; `exit` or Ctrl-] leaves.')
    with _raw_mode():
        _Keyboard(cli, run).forward_until(in_thread(lambda: _print_output(cli, run)))


class _Keyboard:
    def __init__(self, cli: Invocation, run: str) -> None:
        self._cli, self._run = cli, run
        self._numbers = count(1)
        self._sent_size: tuple[int, int] | None = None
        self._gates_read_at = 0.0

    def forward_until(self, output: Future[None]) -> None:
        while not output.done():
            typed = _read(_POLL_SECONDS)
            if _DETACH in typed:
                raise KeyboardInterrupt
            if typed or _size() != self._sent_size:
                self._send(typed, output)
            if time.monotonic() - self._gates_read_at > questions.POLL_SECONDS:
                for gate in questions.open_gates(self._cli, self._run):
                    self._ask(gate, output)
                self._gates_read_at = time.monotonic()
        output.result()

    def _send(self, typed: bytes, output: Future[None]) -> None:
        number, self._sent_size = next(self._numbers), _size()
        while not output.done():
            try:
                return self._cli.client.tries.send_input(self._run, number, typed, *self._sent_size)
            except Conflict:  # The shell has just ended.
                return None
            except Unavailable:
                time.sleep(1)
        return None

    def _ask(self, gate: GateView, output: Future[None]) -> None:
        """The sandbox is frozen meanwhile. Only a key that is pressed by itself answers."""
        _read(0)
        _write(f"\x1b[m\n{questions.question(gate)} [y/n] ".replace("\n", "\r\n"))
        while (key := _read(_POLL_SECONDS).strip().lower()) not in (b"y", b"n", b"\x03", _DETACH):
            if output.done():
                return
        _write("yes\r\n" if key == b"y" else "no\r\n")
        questions.decide(self._cli, gate, allow=key == b"y")


def _print_output(cli: Invocation, run: str) -> None:
    harmless = TerminalFilter()
    for output in cli.client.runs.output(run, follow=True, promptly=True):
        _write(harmless.feed(output.data))


def _read(timeout: float) -> bytes:
    if not select.select([0], [], [], timeout)[0]:
        return b""
    with suppress(OSError):
        if typed := os.read(0, _MAX_INPUT):
            return typed
    raise KeyboardInterrupt  # The terminal is gone.


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return min(rows, 10_000) or 24, min(columns, 10_000) or 80


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Every key, Ctrl-C included, goes to the sandbox."""
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(OSError, termios.error):
            _write(_RESET)
            # This drops unread input, such as the terminal's replies to the sandbox's queries.
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
