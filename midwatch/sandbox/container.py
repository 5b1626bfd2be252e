"""A sandbox's Docker container and its resource limits."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types import LogConfig, Mount, Ulimit

from midwatch.model.units import GiB
from midwatch.sandbox.engine import docker_call
from midwatch.sandbox.types import SandboxSpec
from midwatch.sandbox_image import layout
from midwatch.settings import Settings

# The agent's capabilities, which apply only inside gVisor's kernel. The job has none.
_CAPABILITIES = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "KILL",
    "NET_ADMIN",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETUID",
    "SYS_ADMIN",
    "SYS_PTRACE",
]
_HOSTNAME = "sandbox"
_OPEN_FILES = 16_384
_FILESTORE_STEP = GiB


class Container:
    def __init__(self, api: APIClient, sandbox_id: str) -> None:
        self._api = api
        self.name = f"midwatch-{sandbox_id}"
        self.id = ""
        self.image_id = ""
        self._upper: Path | None = None

    def start(
        self,
        settings: Settings,
        spec: SandboxSpec,
        image_id: str,
        sockets: Path,
        labels: dict[str, str],
    ) -> None:
        cores = len(os.sched_getaffinity(0))
        # Docker's /etc/hostname is a writable host file, so root in the guest could fill the disk.
        (sockets / "hostname").write_text(f"{_HOSTNAME}\n")
        (sockets / "hostname").chmod(0o644)
        limits = self._api.create_host_config(
            runtime=settings.runtime,
            network_mode="none",
            mounts=[
                Mount(layout.SOCKETS, str(sockets), "bind", read_only=True),
                Mount("/etc/hostname", str(sockets / "hostname"), "bind", read_only=True),
            ],
            cap_drop=["ALL"],
            cap_add=_CAPABILITIES,
            security_opt=["no-new-privileges"],
            mem_limit=spec.memory,
            memswap_limit=spec.memory,
            cpu_period=100_000,
            cpu_quota=int(min(spec.cpus or cores, cores) * 100_000),
            ulimits=[
                Ulimit(name="nproc", soft=settings.max_processes, hard=settings.max_processes),
                Ulimit(name="nofile", soft=_OPEN_FILES, hard=_OPEN_FILES),
                Ulimit(name="core", soft=0, hard=0),
            ],
            # This counts gVisor's threads on the host, and reaching it kills the sandbox. It is
            # high enough that a job hits `nproc` first, and gets EAGAIN.
            pids_limit=8 * settings.max_processes + 1024,
            log_config=LogConfig(type="json-file", config={"max-size": "64k"}),
        )
        with docker_call("start a sandbox"):
            self._api.create_container(
                image_id,
                # The guest times out well after other hosts have declared this one dead.
                command=[str(int(5 * settings.host_grace.total_seconds()))],
                name=self.name,
                hostname=_HOSTNAME,
                labels=labels,
                # So Docker sets up no network at all, and mounts no hosts file or resolv.conf.
                network_disabled=True,
                host_config=limits,
                use_config_proxy=False,
            )
            self._api.start(self.name)

    def state(self) -> dict[str, Any]:
        """Docker's `State`, which is empty if the container is gone."""
        return dict(self._inspect().get("State", {}))

    def labels(self) -> dict[str, str]:
        return dict(self._inspect().get("Config", {}).get("Labels") or {})

    def set_paused(self, paused: bool) -> None:
        with docker_call("pause a sandbox" if paused else "resume a sandbox"):
            try:
                (self._api.pause if paused else self._api.unpause)(self.name)
            except APIError:
                state = self.state()
                if state.get("Running") and state["Paused"] != paused:
                    raise

    def min_disk_used(self) -> int:
        """Disk use as the host measures it. It may be too low by up to `_FILESTORE_STEP`."""
        if stores := self._filestores():
            return sum(store.st_blocks * 512 for store in stores)
        with docker_call("measure a sandbox"):
            found = self._api.containers(all=True, size=True, filters={"name": self.name})
        return max([0, *(each.get("SizeRw", 0) - _FILESTORE_STEP for each in found)])

    def min_peak_disk_used(self) -> int:
        """A filestore keeps its length, so this includes space that has been freed since."""
        return sum(max(0, store.st_size - _FILESTORE_STEP) for store in self._filestores())

    def _filestores(self) -> list[os.stat_result]:
        """gVisor's backing files for the sandbox's disk. Only root can see dockerd's folder."""
        if self._upper:
            with suppress(OSError), os.scandir(self._upper) as entries:
                return [e.stat() for e in entries if e.name.startswith(".gvisor.filestore.")]
        return []

    def last_log_line(self) -> str:
        """The last line that the agent, or gVisor, printed."""
        with docker_call("read a sandbox's log"), suppress(APIError):
            return str(self._api.logs(self.name, tail=1).decode(errors="replace").strip()[:200])
        return ""

    def remove(self) -> None:
        with docker_call("remove a sandbox"):
            try:
                self._api.remove_container(self.name, v=True, force=True)
            except NotFound:
                pass
            except APIError as error:
                if "already in progress" not in str(error.explanation):
                    raise
                with suppress(NotFound):
                    self._api.wait(self.name, timeout=60, condition="removed")

    def _inspect(self) -> dict[str, Any]:
        with docker_call("describe a sandbox"):
            try:
                found: dict[str, Any] = self._api.inspect_container(self.name)
            except NotFound:
                return {}
        self.id, self.image_id = found["Id"], found["Image"]
        if upper := ((found.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir"):
            self._upper = Path(upper)
        return found
