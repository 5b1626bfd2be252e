"""The dockerd supervisor: restarts dockerd when it exits. No other Midwatch code runs as root.

It is started once, while a user can type the sudo password, so later restarts need none. It stops
when the file `wanted` in its folder is removed, so stopping needs no sudo either; nor does
replacing a dockerd that hangs, which a file `kill` there asks for. It runs as a script, and imports
only the standard library. Installed systemd units name this file's path.

usage: keeper.py FOLDER RUN_FOLDER
"""

import fcntl
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

KILL_REQUEST = "kill"
_SPARE_BRIDGE = "midwatch0"
_TICKS_PER_SWEEP = 40  # Ten seconds.
_SHIM = re.compile(r"[^\0]*containerd-shim[^\0]*\0-namespace\0([^\0]+)\0-id\0([0-9a-f]{64})\0")


def supervise(folder: Path, run: Path, wanted: Path) -> None:
    owner = folder.stat()
    run.mkdir(mode=0o700, exist_ok=True)
    os.chown(run, owner.st_uid, owner.st_gid)
    kill_request = folder / KILL_REQUEST
    while wanted.exists():
        kill_request.unlink(missing_ok=True)
        _clear_pid_file(run / "docker.pid")
        _clear_pid_file(run / "exec" / "containerd" / "containerd.pid")
        command = ["dockerd", f"--config-file={folder / 'daemon.json'}", f"--bridge={_bridge()}"]
        dockerd = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", "--", *command])
        for tick in itertools.count(1):
            if dockerd.poll() is not None or not wanted.exists():
                break
            if kill_request.exists():
                dockerd.kill()
            if tick % _TICKS_PER_SWEEP == 0:
                kill_orphans(folder, run.name)
            time.sleep(0.25)
        dockerd.terminate()
        dockerd.send_signal(signal.SIGCONT)  # A stopped process would not act on it.
        try:
            dockerd.wait(30)
        except subprocess.TimeoutExpired:
            dockerd.kill()
        if wanted.exists():
            time.sleep(1)
    kill_orphans(folder, run.name)


def kill_orphans(folder: Path, namespace: str) -> None:
    """Kill each sandbox whose container Docker has removed.

    If dockerd dies while it starts a container, it takes that one to have no process. It then
    removes the container, and leaves the sandbox and its shim running.
    """
    containers, parents, shims = folder / "data" / "containers", {}, set()
    if not containers.is_dir():
        return
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            shim = _SHIM.match((process / "cmdline").read_text(errors="replace"))
            parents[process.name] = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if shim and shim[1] == namespace and not (containers / shim[2]).exists():
                shims.add(process.name)
    for pid, parent in parents.items():
        if pid in shims or parent.decode() in shims:
            with suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)


def _clear_pid_file(path: Path) -> None:
    """Wait for the process in a pid file to exit, or a new dockerd would refuse to start."""
    for _ in range(100):
        try:
            command = Path(f"/proc/{int(path.read_text())}/cmdline").read_bytes()
        except (OSError, ValueError):
            break
        if b"dockerd" not in command and b"containerd" not in command:
            break
        time.sleep(0.1)
    path.unlink(missing_ok=True)


def _bridge() -> str:
    """Sandboxes need no bridge. But a dockerd told `none` deletes docker0, whoever owns it."""
    if not _has_link("docker0"):
        return "none"
    if not _has_link(_SPARE_BRIDGE):
        subprocess.run(["ip", "link", "add", _SPARE_BRIDGE, "type", "bridge"], check=False)
        # dockerd insists on an address. This one is reserved for documentation, and routes nowhere.
        subprocess.run(["ip", "address", "add", "192.0.2.1/30", "dev", _SPARE_BRIDGE], check=False)
    return _SPARE_BRIDGE


def _has_link(name: str) -> bool:
    shown = subprocess.run(["ip", "link", "show", name], capture_output=True, check=False)
    return shown.returncode == 0


def _detach(log: Path) -> int:
    """Daemonize. The parent exits once the returned descriptor is closed."""
    waiting, ready = os.pipe()
    if os.fork():
        os.close(ready)
        os.read(waiting, 1)
        os._exit(0)
    os.setsid()
    os.chdir("/")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    return ready


def main(folder: Path, run: Path) -> None:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    ready = _detach(folder / "dockerd.log")
    with open(folder / "keeper.lock", "r+b") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        wanted = folder / "wanted"
        wanted.touch()
        signal.signal(signal.SIGTERM, lambda *_: wanted.unlink(missing_ok=True))
        os.close(ready)
        supervise(folder, run, wanted)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
