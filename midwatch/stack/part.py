"""One program of the stack: how it is started, watched and stopped."""

import http.client
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from midwatch.model.errors import Unavailable
from midwatch.model.units import MiB
from midwatch.stack.progress import wait_until
from midwatch.stack.system import search_path

# -P: a folder named midwatch in the working directory must not be imported.
MIDWATCH = [sys.executable, "-P", "-m", "midwatch"]
START_SECONDS = 180


@dataclass
class Part:
    name: str
    argv: Sequence[str | Path]
    log: Path
    ready: Callable[[], bool]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    stop_seconds: float = 10
    alive_url: str | None = None  # Answers for as long as the part works, whatever others do.
    _process: subprocess.Popen[bytes] | None = field(default=None, init=False)

    @property
    def pid(self) -> int | None:
        """None unless it runs."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self) -> None:
        """Start the process. It dies with the calling thread, so a crash leaves no orphan."""
        self.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.log, "ab") as log:
            self._process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "--", *self.argv],
                env={**os.environ, "PATH": search_path(), **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C must reach only the supervisor, which stops the parts in order.
                start_new_session=True,
            )

    def wait_ready(self, needed: Sequence["Part"] = ()) -> None:
        """Fails at once if this part exits, or one that it needs.

        On a slow machine, Temporal can answer requests and then exit at its own start deadline.
        """

        def exited() -> Part | None:
            return next((part for part in (*needed, self) if not part.pid), None)

        in_time = wait_until(lambda: exited() or self.ready(), START_SECONDS)
        if failed := exited() or (None if in_time else self):
            raise did_not_start(failed.name, failed.log)

    def responds(self, seconds: float) -> bool:
        return self.alive_url is None or answers(self.alive_url, seconds)

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def stop(self) -> None:
        if not self._process:
            return
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # A stopped process would not act on it.
        try:
            self._process.wait(self.stop_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def did_not_start(name: str, log: Path) -> Unavailable:
    return Unavailable(f"The part `{name}` did not start ({last_line(log)}); see {log}.")


def last_line(log: Path) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, log.stat().st_size - 400))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        lines = []
    return lines[-1].rstrip(".") if lines else "its log is empty"


def answers(url: str, seconds: float = 10) -> bool:
    """Whether a plain HTTP GET gives 200. Unlike urllib, this never goes through a proxy."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=seconds)
    try:
        connection.request("GET", parts.path or "/")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def rotate(log: Path, limit: int = 32 * MiB) -> None:
    """Rotate a log, keeping one old file. Copy and truncate, since its writer keeps it open."""
    with suppress(FileNotFoundError):
        if log.stat().st_size > limit:
            shutil.copyfile(log, log.with_name(f"{log.name}.1"))
            os.truncate(log, 0)
