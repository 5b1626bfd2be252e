"""The job's first process. It is forked when the sandbox starts, and waits for its command.

Under gVisor a fork takes longer than the rest of a job's start, so a warm sandbox forks in advance.
"""

import errno
import marshal
import os
import signal
from typing import NoReturn

from midwatch.sandbox_image import layout


class Launcher:
    """Create this before any thread or socket, so that the job inherits none."""

    def __init__(self) -> None:
        (command, self._command), (self._failure, failure) = os.pipe(), os.pipe()
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        self.output = (out, err)
        self.pid = os.fork()
        if not self.pid:
            os.close(self._command)
            _become_job(command, failure, stdout, stderr)
        for child_end in (command, failure, stdout, stderr):
            os.close(child_end)

    def launch(self, argv: list[str], environment: dict[str, str], terminal: str | None) -> None:
        """Raises OSError if the program cannot be run."""
        with open(self._command, "wb") as command:
            command.write(marshal.dumps((argv, environment, terminal)))
        # A successful exec closes this pipe without writing to it.
        if number := os.read(self._failure, 1):
            raise OSError(number[0], os.strerror(number[0]))


def _become_job(command: int, failure: int, stdout: int, stderr: int) -> NoReturn:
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
        os.get_exec_path()  # Do its lazy import ahead of time.
        with open(command, "rb") as pipe_in:
            argv, environment, terminal = marshal.loads(pipe_in.read())
        if terminal:
            os.login_tty(os.open(terminal, os.O_RDWR))
        # Not earlier: a read-only mount may have covered the folder since the fork.
        os.chdir(layout.WORKSPACE)
        os.execvpe(argv[0], argv, environment)
    except Exception as error:
        os.write(failure, bytes([getattr(error, "errno", None) or errno.EINVAL]))
    finally:
        os._exit(126)
