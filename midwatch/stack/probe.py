"""Tries, in a real sandbox, what the guest agent needs from gVisor and Docker.

A version says too little: some builds of runsc report none, and one that starts a sandbox may still
lack a system call.
"""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from docker import APIClient

from midwatch.model.errors import MidwatchError, SandboxLost, Unavailable
from midwatch.model.units import MiB
from midwatch.sandbox import image, runtime
from midwatch.sandbox.container import Container
from midwatch.sandbox.engine import connect, docker_call
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.trace.tracer import Tracer
from midwatch.sandbox.types import Exited, Job, Output, SandboxSpec
from midwatch.settings import Settings
from midwatch.stack import system

_SPEC = SandboxSpec(image.DEFAULT, 256 * MiB, cpus=1)
# The agent resolves the name to an address inside the sandbox, and accepts the connection itself.
_JOB = """
set -e
: >out/allowed
if true 2>/dev/null >forbidden; then echo "a read-only folder can be written"; exit 1; fi
: <>/dev/tcp/probe.test/443
"""


def run(settings: Settings) -> None:
    """Raise Unavailable, with the cause and its remedy, unless jobs can run on this host."""
    with closing(connect(settings)) as api:
        with docker_call("answer"):
            runtimes = api.info().get("Runtimes") or {}
        runtime.check(settings.runtime, runtimes)
        try:
            _try_a_sandbox(api, settings, image.resolve(api, settings, _SPEC.image))
        except _Unmet as unmet:
            runsc = runtimes[settings.runtime]["path"]
            raise Unavailable(
                f"A test sandbox could not {unmet}; if {runsc} is from before 2024 (it reports "
                f"{runtime.version(runsc) or 'no version'}), {system.runsc_remedy(runsc)}."
            ) from None


def run_if_host_changed(settings: Settings, tag: str) -> None:
    """Like `run`, but skipped if it has passed with this kernel, Docker, runsc and image."""
    with closing(connect(settings)) as api, docker_call("answer"):
        info = api.info()
    runsc = (info.get("Runtimes") or {}).get(settings.runtime) or {}
    program = shutil.which(runsc.get("path", ""))
    versions = [info.get(name) for name in ("KernelVersion", "CgroupVersion", "ServerVersion")]
    host = json.dumps([*versions, runsc, program and os.stat(program).st_ctime, tag]).encode()
    passed = settings.home / "probed.json"
    if not passed.exists() or passed.read_bytes() != host:
        run(settings)
        passed.write_bytes(host)


class _Unmet(Exception):
    """The text completes "A test sandbox could not ..."."""


@contextmanager
def _needs_to(action: str) -> Iterator[None]:
    try:
        yield
    except MidwatchError as error:
        cause = str(error).rpartition("; ")[0] or str(error)  # Without the error's own remedy.
        raise _Unmet(f"{action} ({cause[:1].lower()}{cause[1:]})") from None


def _try_a_sandbox(api: APIClient, settings: Settings, image_id: str) -> None:
    with _unstarted_sandbox(api, settings) as (sandbox, sockets):
        with _needs_to("start and connect to the host"):
            sandbox.container.start(settings, _SPEC, image_id, sockets, labels={})
            sandbox.wait_ready()
        with _needs_to("mount a folder read-only, which `write:` needs"):
            sandbox.protect([], writable=[b"out/"])
        with _needs_to("pause and resume"):
            sandbox.pause()
            sandbox.resume()
        with _needs_to("run a job that writes a file and opens a connection"):
            _run_job(sandbox)
        with _needs_to("watch the job's files"):
            next(sandbox.watch())


def _run_job(sandbox: Sandbox) -> None:
    sandbox.start(Job(["bash", "-c", _JOB], ports=[443]))
    events = list(sandbox.events())
    if Exited(0) not in events:
        output = b"".join(event.data for event in events if isinstance(event, Output))
        raise SandboxLost(" ".join(output.decode(errors="replace").split()))


@contextmanager
def _unstarted_sandbox(api: APIClient, settings: Settings) -> Iterator[tuple[Sandbox, Path]]:
    """Made without `Sandboxes`, which would overwrite the trace config of a running worker."""
    name = f"probe-{secrets.token_hex(4)}"
    sockets = (settings.socket_folder or settings.home / "sockets") / name
    sockets.mkdir(mode=0o700, parents=True)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, sockets)
        handle = os.open(sockets, os.O_PATH)
        cleanup.callback(os.close, handle)
        short_path = Path(f"/proc/self/fd/{handle}")  # A socket's path is limited to 107 bytes.
        sandbox = Sandbox(name, Container(api, name), short_path, Tracer("off", short_path))
        cleanup.callback(sandbox.container.remove)
        cleanup.callback(sandbox.detach)
        yield sandbox, sockets
