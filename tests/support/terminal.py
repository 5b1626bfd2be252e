"""Runs the CLI on a real pseudo-terminal, as its controlling terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import termios
import time
from contextlib import contextmanager, suppress


class Screen:
    def __init__(self, descriptor, process):
        self.process, self.text = process, ""
        self._descriptor, self._position = descriptor, 0

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._descriptor, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def expect(self, pattern, timeout=60):
        """Wait for new output that matches, and give all of it up to the match's end."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while not (match := re.compile(pattern).search(self.text, self._position)):
            assert self._read(deadline), f"No {pattern!r} in {self.text[self._position :]!r}"
        start, self._position = self._position, match.end()
        return self.text[start : match.end()]

    def finish(self, timeout=90):
        """Read to the end, and give the exit code."""
        deadline = time.monotonic() + timeout
        while self._read(deadline):
            pass
        return self.process.wait(timeout)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._descriptor)[3] & termios.ECHO)

    def _read(self, deadline):
        with suppress(OSError):  # The command has ended.
            if select.select([self._descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
                data = os.read(self._descriptor, 65536)
                self.text += data.decode(errors="replace")
                return bool(data)
        return False


@contextmanager
def on_a_terminal(cli, *arguments):
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with cli.start(
        *arguments,
        **streams,
        env={"NO_COLOR": "1", "TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        os.close(theirs)
        try:
            yield Screen(ours, process)
        finally:
            os.close(ours)
