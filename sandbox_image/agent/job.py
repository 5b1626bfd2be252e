"""The job's processes, from the start of the first to the end of the last."""

import errno
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent.command_gate import CommandGate
from midwatch.sandbox_image.agent.events import Events
from midwatch.sandbox_image.agent.launcher import Launcher
from midwatch.sandbox_image.protocol import CHUNK, Input, Start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from midwatch.sandbox_image.agent.terminal import Terminal

_POLL = 0.02
_EXIT_GRACE = 0.25  # Seconds for a child such as `tee` to finish after the command exits.


class Job:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._launcher = Launcher()
        self._lock = threading.Lock()
        self._started = False
        self._spawned = False
        self._kill_at: float | None = None
        self._ended = threading.Event()
        self._terminal: Terminal | None = None
        self.started_ns: int | None = None

    def start(self, start: Start, prepare: Callable[[Start], None]) -> None:
        with self._lock:
            if self._started:
                return
            prepare(start)
            environment = _environment(start.environment)
            gate = CommandGate(start, self._events, environment)
            self._started, self.started_ns = True, time.time_ns()
        threading.Thread(target=self._run, args=(start.argv, gate), daemon=True).start()

    def type(self, typed: Input) -> None:
        from midwatch.sandbox_image.agent.terminal import Terminal

        with self._lock:
            terminal = self._terminal = self._terminal or Terminal()
        terminal.type(typed)

    def stop(self, grace: float, on_wait: Callable[[], None]) -> None:
        with self._lock:
            self._kill_at = time.monotonic() + grace
            if not self._spawned and not self._ended.is_set():
                self._started = True
                self._ended.set()
                self._events.exit(128 + signal.SIGTERM)
            _signal_all(signal.SIGTERM)
            if self._terminal:  # An interactive shell ignores SIGTERM.
                _signal_all(signal.SIGHUP)
        while not self._ended.wait(min(1, max(_POLL, self._kill_at - time.monotonic()))):
            on_wait()
            if time.monotonic() >= self._kill_at:
                _signal_all(signal.SIGKILL)

    def _run(self, argv: list[str], gate: CommandGate) -> None:
        if refusal := gate.check_job_command(argv):
            return self._fail(126, refusal)
        try:
            with self._lock:
                if self._ended.is_set():
                    return None
                terminal = self._terminal.path if self._terminal else None
                self._launcher.launch(argv, gate.environment, terminal)
                self._spawned = True
        except OSError as error:
            if error.errno == errno.ENOENT:
                return self._fail(127, f"{argv[0]}: command not found")
            return self._fail(126, f"{argv[0]}: {error.strerror}")
        outputs = [iter(partial(os.read, pipe, CHUNK), b"") for pipe in self._launcher.output]
        if self._terminal:
            outputs = [self._terminal.output(self._ended.is_set)]
        copiers = [threading.Thread(target=self._copy, args=each) for each in enumerate(outputs, 1)]
        for copier in copiers:
            copier.start()
        code = _wait_for(self._launcher.pid)
        self._kill_leftovers()
        for copier in copiers:
            copier.join()
        return self._events.exit(code)

    def _kill_leftovers(self) -> None:
        """Kill leftover processes after `_EXIT_GRACE`, or when a stop's grace period ends."""
        deadline = time.monotonic() + _EXIT_GRACE
        while _reap():
            if time.monotonic() >= (self._kill_at or deadline):
                _signal_all(signal.SIGKILL)
            time.sleep(_POLL)
        self._ended.set()

    def _copy(self, stream: int, output: Iterable[bytes]) -> None:
        for data in output:
            self._events.write(stream, data)

    def _fail(self, code: int, message: str) -> None:
        with self._lock:
            if not self._ended.is_set():
                self._events.write(2, f"midwatch: {message}\n".encode()[:CHUNK])
                self._ended.set()
                self._events.exit(code)


def _environment(given: list[str]) -> dict[str, str]:
    """The image's own variables, then Midwatch's, then the task's."""
    own = {
        "HOME": layout.HOME,
        "USER": layout.JOB_USER,
        "LOGNAME": layout.JOB_USER,
        "SHELL": "/bin/bash",
        "PATH": f"{layout.HOME}/.local/bin:{os.environ['PATH']}",
        "MIDWATCH_TOKEN_FILE": layout.TOKEN_FILE,
    }
    defaults = {
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",  # Otherwise a killed job loses its last lines of output.
        "NPM_CONFIG_PREFIX": f"{layout.HOME}/.local",
        # These checks contact hosts that the task has not allowed, and would show up as denials.
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    return defaults | inherited | own | dict(pair.split("=", 1) for pair in given)


def _wait_for(pid: int) -> int:
    """Wait for `pid` and return its exit code as a shell would. Also reaps orphans."""
    while (ended := os.wait())[0] != pid:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _reap() -> bool:
    """Reap exited children, and return whether any are still running."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _signal_all(number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, number)
