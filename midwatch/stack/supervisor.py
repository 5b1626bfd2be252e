"""The process behind `midwatch up`: starts the parts, and restarts one that dies or hangs."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import structlog

from midwatch.model.errors import Conflict, MidwatchError
from midwatch.settings import Settings, load_settings
from midwatch.stack import installation, layout, state, watchdog
from midwatch.stack.dockerd import Dockerd
from midwatch.stack.minio import minio_of
from midwatch.stack.part import MIDWATCH, Part, answers, rotate
from midwatch.stack.state import State
from midwatch.stack.temporal import temporal_part
from midwatch.telemetry import logs

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

log = structlog.get_logger()


class Backoff:
    """Restarts at once after a crash, and ever more slowly while a part cannot stay up."""

    STABLE_AFTER, MAX_DELAY = 5.0, 10.0

    def __init__(self) -> None:
        self._last = -self.STABLE_AFTER - self.MAX_DELAY
        self._delay = 0.0

    def allows(self, now: float) -> bool:
        since = now - self._last
        if since < self._delay:
            return False
        stable = since >= self._delay + self.STABLE_AFTER
        self._delay = 0.25 if stable else min(self._delay * 2, self.MAX_DELAY)
        self._last = now
        return True


class Supervisor:
    def __init__(self, settings: Settings, image: str) -> None:
        self._settings = settings
        self._image = image
        self._layout = layout.read(settings.home)
        self._dockerd = layout.dockerd_of(settings) if self._layout.has_docker else None
        self._parts: list[Part] = []

    def run(self, ready: Callable[[State], object]) -> None:
        """Run until a stop signal arrives, then stop every part and return."""
        if not state.claim(self._settings.home):
            raise Conflict("The stack is up already; `midwatch down` stops it.")
        logs.configure(self._settings)
        with ExitStack() as running, _until_signalled():
            if self._dockerd:
                running.callback(self._dockerd.stop)
            self._start(running, self._services())
            installation.set_up_and_log_in(self._settings)
            self._start(running, self._own_parts())
            state.publish(self._state())
            ready(self._state())
            self._start_watchdogs(running)
            self._watch()

    def _start(self, running: ExitStack, parts: list[Part]) -> None:
        for part in parts:
            running.callback(part.stop)
            part.start()
        for part in parts:
            part.wait_ready(needed=[*self._parts, *parts])
        self._parts += parts

    def _start_watchdogs(self, running: ExitStack) -> None:
        over = threading.Event()
        running.callback(over.set)
        watched: dict[str, watchdog.Watched] = {part.name: part for part in self._parts}
        if self._dockerd:
            watched["docker"] = watchdog.WatchedDockerd(self._dockerd, self._settings)
        for name, part in watched.items():
            args = name, part, self._settings.stall_timeout, over
            threading.Thread(target=watchdog.watch, args=args, daemon=True).start()

    def _watch(self) -> None:
        watched: list[Part | Dockerd] = [*self._parts, *filter(None, [self._dockerd])]
        backoffs = [Backoff() for _ in watched]
        published = self._state()
        while True:
            time.sleep(0.25)
            # A full disk must not end the one process that can bring the others back.
            with suppress(OSError, MidwatchError):
                for part, backoff in zip(watched, backoffs, strict=True):
                    _restart_if_dead(part, backoff)
                if (now := self._state()) != published:
                    state.publish(now)
                    published = now
                for part in watched:
                    rotate(part.log)

    def _services(self) -> list[Part]:
        where, settings, parts = self._layout, self._settings, []
        if where.has_s3:
            parts.append(minio_of(settings))
        if where.has_temporal:
            addresses = settings.temporal_address, where.saved["temporal_ui_url"]
            parts.append(temporal_part(where.data("temporal"), where.log("temporal"), *addresses))
        return parts

    def _own_parts(self) -> list[Part]:
        def part(name: str, command: str, url: str) -> Part:
            return Part(
                name,
                [*MIDWATCH, command],
                self._layout.log(name),
                ready=lambda: answers(f"{url}/readyz"),
                alive_url=f"{url}/healthz",
                env={"MIDWATCH_HOME": str(self._settings.home)},
                stop_seconds=self._settings.drain_timeout.total_seconds() + 15,
            )

        urls = self._state()
        return [part("api", "serve", urls["api_url"]), part("worker", "worker", urls["worker_url"])]

    def _state(self) -> State:
        settings, where = self._settings, self._layout
        api_url = layout.local_url(settings.listen)
        folders = {
            "s3": where.data("s3") if where.has_s3 else None,
            "temporal": where.data("temporal") if where.has_temporal else None,
            "records": None if settings.database_url else where.data("records"),
            "docker": self._dockerd.folder if self._dockerd else None,
        }
        pids: dict[str, int | None] = dict.fromkeys(["worker", "api", "temporal", "s3"])
        pids |= {part.name: part.pid for part in self._parts}
        return {
            "api_url": api_url,
            "console_url": (settings.public_url or api_url).rstrip("/"),
            "temporal_address": settings.temporal_address,
            "temporal_ui_url": settings.temporal_ui_url,
            "worker_url": layout.local_url(settings.metrics_listen or ""),
            "docker_host": settings.docker_host,
            "runtime": settings.runtime,
            "image": self._image,
            "home": str(settings.home),
            "logs": str(where.log("stack").parent),
            "data_dirs": {name: str(path) if path else None for name, path in folders.items()},
            "pids": pids | {"docker": self._dockerd.pid if self._dockerd else None},
            "supervisor_pid": os.getpid(),
        }


def _restart_if_dead(part: Part | Dockerd, backoff: Backoff) -> None:
    if isinstance(part, Dockerd):
        # The dockerd supervisor restarts dockerd. This restarts only that supervisor.
        if not part.supervisor_pid and backoff.allows(time.monotonic()):
            log.warning("restarting", part="docker", log=str(part.log))
            part.start(ask=False)
    elif not part.pid and backoff.allows(time.monotonic()):
        log.warning("restarting", part=part.name, log=str(part.log))
        part.start()


class _Stop(BaseException):
    pass


@contextmanager
def _until_signalled() -> Iterator[None]:
    """The first signal ends the block. Later ones are ignored, so that stopping is orderly."""

    def handle_with(handler: Callable[..., None]) -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM:
                signal.signal(number, handler)

    def stop(*_: object) -> None:
        raise _Stop

    handle_with(stop)
    try:
        with suppress(_Stop):
            yield
    finally:
        handle_with(lambda *_: None)


def main(image: str) -> None:
    """Entry point of `up --detach`, which reads stdout to EOF: empty means ready, else an error."""

    def close_stdout(_: State) -> None:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    try:
        Supervisor(load_settings(), image).run(close_stdout)
    except MidwatchError as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
