"""The job's first process. It is forked as the sandbox starts, and waits to be told what to run.

Under gVisor a fork takes longer than all the rest of a job's start, and so a warm sandbox has it
behind it.
"""

import errno
import marshal
import os
import signal
from typing import NoReturn

from midwatch.sandbox_image import layout


class Launcher:
    """Make it before any thread or socket, none of which the job may inherit."""

    def __init__(self) -> None:
        (order, self._order), (self._failure, failure) = os.pipe(), os.pipe()
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        self.output = (out, err)
        self.pid = os.fork()
        if not self.pid:
            os.close(self._order)
            _become_job(order, failure, stdout, stderr)
        for theirs in (order, failure, stdout, stderr):
            os.close(theirs)

    def launch(self, argv: list[str], environment: dict[str, str]) -> None:
        """Raises OSError if the program cannot be run."""
        with open(self._order, "wb") as order:
            order.write(marshal.dumps((argv, environment)))
        # A program that starts closes this pipe unwritten.
        if number := os.read(self._failure, 1):
            raise OSError(number[0], os.strerror(number[0]))


def _become_job(order: int, failure: int, stdout: int, stderr: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number, pipe in ((1, stdout), (2, stderr)):
            os.fchown(pipe, layout.JOB_ID, layout.JOB_ID)  # So that it can open /dev/stderr.
            os.dup2(pipe, number)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.setsid()
        os.setgroups([])
        os.setgid(layout.JOB_ID)
        os.setuid(layout.JOB_ID)
        os.get_exec_path()  # Its first call imports a module.
        with open(order, "rb") as told:
            argv, environment = marshal.loads(told.read())
        os.chdir(layout.WORKSPACE)  # Only now, since a read-only mount may have come over it.
        os.execvpe(argv[0], argv, environment)
    except Exception as error:
        os.write(failure, bytes([getattr(error, "errno", None) or errno.EINVAL]))
    finally:
        os._exit(126)
