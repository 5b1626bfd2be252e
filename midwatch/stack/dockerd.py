"""A private dockerd with gVisor, separate from any Docker that the user runs."""

import hashlib
import json
import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from midwatch.home import write_private
from midwatch.model.errors import Invalid, Unavailable
from midwatch.sandbox.runtime import registration
from midwatch.stack import keeper, locks, system
from midwatch.stack.part import START_SECONDS, did_not_start
from midwatch.stack.progress import say, wait_until


def short_name(folder: Path) -> str:
    """A name unique to this folder, for system-wide things such as units and paths in /run."""
    return f"midwatch-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:10]}"


@dataclass(frozen=True)
class Dockerd:
    """The dockerd whose images and containers are in `folder`, whether or not it runs."""

    folder: Path
    runtime: str

    @property
    def name(self) -> str:
        return short_name(self.folder)

    @property
    def run_folder(self) -> Path:
        """The folder for sockets, since a path in the home may exceed 107 bytes. Boot clears it."""
        return Path("/run", self.name)

    @property
    def host(self) -> str:
        return f"unix://{self.run_folder}/docker.sock"

    @property
    def log(self) -> Path:
        return self.folder / "dockerd.log"

    @property
    def supervisor_pid(self) -> int | None:
        return locks.holder(self.folder / "keeper.lock")

    @property
    def pid(self) -> int | None:
        with suppress(OSError, ValueError):
            pid = int((self.run_folder / "docker.pid").read_text())
            if self.supervisor_pid and Path(f"/proc/{pid}").exists():
                return pid
        return None

    @property
    def supervisor_command(self) -> list[str]:
        python = [sys.executable, "-I", "-S", "-B"]
        return [*python, keeper.__file__, str(self.folder), str(self.run_folder)]

    def start(self, *, ask: bool = True) -> None:
        """Start it unless it runs. With `ask`, sudo may ask for a password."""
        self.configure()
        if self.supervisor_pid:
            return
        if os.geteuid():
            say("Starting Midwatch's own dockerd, with sudo.")
        command = system.as_root(self.supervisor_command, ask=ask)
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            raise Unavailable(
                "dockerd needs root privileges, and sudo failed; run this at a terminal, as a "
                "user who may use sudo."
            )

    def configure(self) -> None:
        # With a comma dockerd does not start. With the others it copies the image for each sandbox.
        if set(",:\\") & set(str(self.folder.resolve())) and not (self.folder / "data").exists():
            raise Invalid(
                f"Docker cannot keep its data in {self.folder.resolve()}, as the path has a comma, "
                "colon or backslash; set MIDWATCH_DOCKER_DATA to another folder."
            )
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path, config = self.folder / "daemon.json", self._config()
        if path.exists() and b'"features"' not in path.read_bytes():
            # An earlier release let Docker choose the store, and a change would hide its images.
            del config["features"]
        write_private(path, json.dumps(config, indent=2).encode())
        # Made here, so that they belong to the user and not to root.
        for name in ("keeper.lock", "dockerd.log"):
            (self.folder / name).touch()

    def ready(self) -> bool:
        try:
            self._request("GET", "/_ping")
        except (OSError, HTTPException):
            return False
        return True

    def wait_ready(self) -> None:
        wait_until(lambda: not self.supervisor_pid or self.ready(), START_SECONDS / 3)
        if not self.ready():
            raise did_not_start("docker", self.log)

    def stop(self) -> None:
        if not self.supervisor_pid:
            return
        # With live-restore, containers outlive dockerd, so remove them before stopping it.
        with suppress(OSError, HTTPException, ValueError):
            for container in json.loads(self._request("GET", "/containers/json?all=1")):
                self._request("DELETE", f"/containers/{container['Id']}?force=1")
        (self.folder / "wanted").unlink(missing_ok=True)
        if not wait_until(lambda: not self.supervisor_pid, 60):
            raise Unavailable(f"dockerd did not stop; see {self.log}.")

    def _request(self, method: str, path: str) -> bytes:
        # docker-py and httpx both leak a socket each time that they find no dockerd.
        with closing(HTTPConnection("docker")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(30)
            connection.sock.connect(self.host.removeprefix("unix://"))
            connection.request(method, path)
            return connection.getresponse().read()

    def _config(self) -> dict[str, object]:
        runsc = registration(str(system.find("runsc")), self.folder / "trace.json")
        return {
            "hosts": [self.host],
            "group": str(os.getegid()),
            "data-root": str(self.folder / "data"),
            "exec-root": str(self.run_folder / "exec"),
            "pidfile": str(self.run_folder / "docker.pid"),
            # Where the system runs a containerd, dockerd uses that one.
            "containerd-namespace": self.name,
            "containerd-plugins-namespace": f"{self.name}-plugins",
            # Docker 29 would keep images and jobs' files in that containerd's folder, not in ours.
            "features": {"containerd-snapshotter": False},
            "runtimes": {self.runtime: runsc},
            "live-restore": True,
            "iptables": False,
            "ip6tables": False,
            "ip-forward": False,
            "ip-masq": False,
            "log-level": "warn",
        }
