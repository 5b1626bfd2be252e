"""The pseudo-terminal of a job that is an interactive shell."""

import fcntl
import os
import select
import signal
import struct
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.protocol import CHUNK, Input

_POLL = 0.1


class Terminal:
    def __init__(self) -> None:
        # The job's end stays open here too, so that reading never fails while the job reopens it.
        self._master, self._job_end = os.openpty()
        self.path = os.ttyname(self._job_end)
        os.fchown(self._job_end, layout.JOB_ID, layout.JOB_ID)
        with suppress(OSError):  # gVisor's own /dev/tty fails to open.
            os.symlink(self.path, "/dev/tty.new")
            os.replace("/dev/tty.new", "/dev/tty")
        self._lock = threading.Lock()
        self._number = -1
        self._size: tuple[int, int] | None = None
        self._typed = SimpleQueue[bytes]()
        threading.Thread(target=self._write_typed, daemon=True).start()

    def type(self, typed: Input) -> None:
        with self._lock:
            if typed.number <= self._number:
                return  # The host sent it again.
            self._number = typed.number
            self._resize(typed.rows, typed.columns)
            self._typed.put(typed.data)

    def output(self, ended: Callable[[], bool]) -> Iterator[bytes]:
        while True:
            last = ended()
            if select.select([self._master], [], [], 0 if last else _POLL)[0]:
                yield os.read(self._master, CHUNK)
            elif last:
                return

    def _resize(self, rows: int, columns: int) -> None:
        if self._size == (rows, columns):
            return
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        if self._size:  # Linux would signal the foreground processes, and gVisor does not.
            with suppress(ProcessLookupError):
                os.kill(-1, signal.SIGWINCH)
        self._size = rows, columns

    def _write_typed(self) -> None:
        """In a thread, since a write blocks while the job reads nothing."""
        while True:
            data = self._typed.get()
            while data:
                data = data[os.write(self._master, data) :]
