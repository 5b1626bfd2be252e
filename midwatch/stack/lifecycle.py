"""`up` and `down`."""

import fcntl
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from midwatch.home import default_home
from midwatch.model.errors import Conflict, Unavailable
from midwatch.sandbox import image
from midwatch.settings import Settings, load_settings
from midwatch.stack import layout, probe, state, system
from midwatch.stack.layout import Layout
from midwatch.stack.minio import minio_of
from midwatch.stack.part import START_SECONDS, answers, did_not_start
from midwatch.stack.programs import MINIO, TEMPORAL
from midwatch.stack.progress import say, wait_until
from midwatch.stack.state import State


def up(ready: Callable[[State], object]) -> None:
    """Run the stack in this process, until a signal ends it."""
    # Only the supervisor needs the server's libraries, which take a second to load.
    from midwatch.stack.supervisor import Supervisor

    home = default_home()
    with ExitStack() as starting:
        starting.enter_context(_startup_lock(home))
        if state.supervisor_pid(home):
            raise Conflict("The stack is up already; `midwatch down` stops it.")

        def started(now: State) -> None:
            starting.close()
            ready(now)

        Supervisor(*prepare()).run(started)


def up_detached() -> State:
    """Start the stack in the background unless it is up, and wait until it serves."""
    home = default_home()
    log = layout.read(home).log("stack")
    with _startup_lock(home):
        if not state.supervisor_pid(home):
            _spawn(*prepare(), log)
        for name in ("api", "worker"):
            _await_part(home, name)
    if now := state.current(home):
        return now
    raise did_not_start("stack", log)


def down() -> bool:
    """Stop whatever runs of this home's stack, and say whether anything did."""
    home = default_home()
    if pid := state.supervisor_pid(home):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)
        # The supervisor kills a part that does not stop in time, so this wait ends.
        if not wait_until(lambda: state.supervisor_pid(home) != pid, 5):
            say("Waiting for running jobs, and for the parts to stop.")
            wait_until(lambda: state.supervisor_pid(home) != pid, math.inf)
    # The other parts die with their supervisor. dockerd runs as root, and outlives a crashed one.
    dockerd = layout.dockerd_of(load_settings())
    leftover = layout.read(home).has_docker and dockerd.supervisor_pid
    if leftover:
        dockerd.stop()
    return bool(pid or leftover)


@contextmanager
def store_only() -> Iterator[Settings]:
    """Yield settings with a reachable bucket. If the stack is down, run only its S3 server."""
    home = default_home()
    with ExitStack() as running:
        running.enter_context(_startup_lock(home))
        if state.supervisor_pid(home) or layout.is_chosen(load_settings(), "s3_url"):
            running.close()
        else:
            layout.arrange(load_settings())
            server = minio_of(load_settings())
            running.callback(server.stop)
            server.start()
            server.wait_ready()
        yield load_settings()


def prepare() -> tuple[Settings, str]:
    """Do the setup that may be slow or ask for a password. Returns the settings and image tag."""
    where = layout.arrange(load_settings())
    settings = load_settings()
    install(where)
    with ExitStack() as on_failure:
        if where.has_docker:
            dockerd = layout.dockerd_of(settings)
            if not dockerd.supervisor_pid:
                on_failure.callback(dockerd.stop)
            dockerd.start()
            dockerd.wait_ready()
        tag = image.ensure(settings, say)
        probe.run_if_host_changed(settings, tag)
        on_failure.pop_all()
    return settings, tag


def install(where: Layout) -> None:
    if where.has_docker:
        system.ensure_packages()
    if where.has_s3:
        MINIO.path()
    if where.has_temporal:
        TEMPORAL.path()


def _spawn(settings: Settings, tag: str, log: Path) -> None:
    say(f"Starting the stack in {settings.home}.")
    log.parent.mkdir(mode=0o700, exist_ok=True)
    supervisor = [sys.executable, "-P", "-m", "midwatch.stack.supervisor", tag]
    with open(log, "ab") as output:
        started = subprocess.run(
            ["setsid", "--fork", *supervisor],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            text=True,
            check=False,
        )
    if error := started.stdout.strip():
        raise Unavailable(error)
    if not state.current(settings.home):
        raise did_not_start("stack", log)


def _await_part(home: Path, name: str) -> None:
    def ready_or_stopped() -> bool:
        now = state.current(home)
        if now is None:
            return not state.supervisor_pid(home)
        return answers(f"{now['api_url'] if name == 'api' else now['worker_url']}/readyz")

    if not wait_until(ready_or_stopped, START_SECONDS):
        raise did_not_start(name, layout.read(home).log(name))


@contextmanager
def _startup_lock(home: Path) -> Iterator[None]:
    """Serialize concurrent `up` commands: the second waits, then finds the stack running."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(home / "up.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
