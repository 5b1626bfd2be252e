"""The job's processes, from the start of the first to the end of the last."""

import errno
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent.events import Events
from midwatch.sandbox_image.agent.gatekeeper import Gatekeeper
from midwatch.sandbox_image.agent.launcher import Launcher
from midwatch.sandbox_image.protocol import CHUNK, Start

_POLL = 0.02
_LAST_WORDS = 0.25  # For a `tee` that is still writing when the command has ended.


class Job:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._launcher = Launcher()
        self._lock = threading.Lock()
        self._begun = False
        self._spawned = False
        self._kill_at: float | None = None
        self._gone = threading.Event()
        self.started_ns: int | None = None

    def start(self, start: Start, prepare: Callable[[Start], None]) -> None:
        with self._lock:
            if self._begun:
                return
            prepare(start)
            environment = _environment(start.environment)
            gatekeeper = Gatekeeper(start, self._events, environment)
            self._begun, self.started_ns = True, time.time_ns()
        threading.Thread(target=self._run, args=(start.argv, gatekeeper), daemon=True).start()

    def stop(self, grace: float, on_wait: Callable[[], None]) -> None:
        with self._lock:
            self._kill_at = time.monotonic() + grace
            if not self._spawned and not self._gone.is_set():
                self._begun = True
                self._gone.set()
                self._events.exit(128 + signal.SIGTERM)
            _signal_all(signal.SIGTERM)
        while not self._gone.wait(min(1, max(_POLL, self._kill_at - time.monotonic()))):
            on_wait()
            if time.monotonic() >= self._kill_at:
                _signal_all(signal.SIGKILL)

    def _run(self, argv: list[str], gatekeeper: Gatekeeper) -> None:
        if refusal := gatekeeper.refuses(argv):
            return self._fail(126, refusal)
        try:
            with self._lock:
                if self._gone.is_set():
                    return None
                self._launcher.launch(argv, gatekeeper.environment)
                self._spawned = True
        except OSError as error:
            if error.errno == errno.ENOENT:
                return self._fail(127, f"{argv[0]}: command not found")
            return self._fail(126, f"{argv[0]}: {error.strerror}")
        copiers = []
        for stream, pipe in enumerate(self._launcher.output, 1):
            copiers.append(threading.Thread(target=self._copy, args=(stream, pipe)))
            copiers[-1].start()
        code = _wait_for(self._launcher.pid)
        self._end_the_rest()
        for copier in copiers:
            copier.join()
        return self._events.exit(code)

    def _end_the_rest(self) -> None:
        """What the command leaves behind dies with it, or once the grace of a stop is over."""
        last_words = time.monotonic() + _LAST_WORDS
        while _reap():
            if time.monotonic() >= (self._kill_at or last_words):
                _signal_all(signal.SIGKILL)
            time.sleep(_POLL)
        self._gone.set()

    def _copy(self, stream: int, pipe: int) -> None:
        while data := os.read(pipe, CHUNK):
            self._events.write(stream, data)

    def _fail(self, code: int, message: str) -> None:
        with self._lock:
            if not self._gone.is_set():
                self._events.write(2, f"midwatch: {message}\n".encode()[:CHUNK])
                self._gone.set()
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
        "PYTHONUNBUFFERED": "1",  # Or a job that is killed takes its last lines with it.
        "NPM_CONFIG_PREFIX": f"{layout.HOME}/.local",
        # Each would call a host that the task has not allowed, and so be reported as a denial.
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    return defaults | inherited | own | dict(pair.split("=", 1) for pair in given)


def _wait_for(pid: int) -> int:
    """Its exit code, as a shell would give it. Orphans come to process 1, and are reaped too."""
    while (ended := os.wait())[0] != pid:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _reap() -> bool:
    """Whether any process is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _signal_all(number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, number)
