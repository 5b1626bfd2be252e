"""All the sandboxes of one host."""

import os
import re
import secrets
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from docker import APIClient

from midwatch.model.errors import SandboxLost, Unavailable
from midwatch.sandbox import image, runtime
from midwatch.sandbox.container import Container
from midwatch.sandbox.engine import connect, docker_call
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.layers import Layers
from midwatch.sandbox.start_limiter import StartLimiter
from midwatch.sandbox.trace.tracer import Tracer
from midwatch.sandbox.types import SandboxSpec
from midwatch.settings import Settings

_INSTALLATION, _HOST, _SANDBOX = "midwatch.installation", "midwatch.host", "midwatch.sandbox"
_ID = re.compile(r"[0-9a-f]{16}")
_MAX_FOLDER_BYTES = 70  # A unix socket's whole path is limited to 107 bytes.


class Sandboxes:
    """Manages only the containers whose labels name this installation and this host."""

    def __init__(self, settings: Settings, installation_id: str, host_id: str) -> None:
        self._settings = settings
        self._labels = {_INSTALLATION: installation_id, _HOST: host_id}
        self._lock = threading.RLock()
        self._start_limiter = StartLimiter()
        self._attached: dict[str, Sandbox] = {}
        self._client: APIClient | None = None
        self._checked = False
        self._folder = (settings.socket_folder or settings.home / "sockets") / host_id[:16]
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._handle = os.open(self._folder, os.O_PATH)
        self._short_folder = self._folder
        if len(os.fsencode(self._folder)) > _MAX_FOLDER_BYTES:
            self._short_folder = Path(f"/proc/{os.getpid()}/fd/{self._handle}")
        self._tracer = Tracer(settings.trace, self._short_folder)
        self._trace_file: Path | None = None
        self.layers = Layers(lambda: self._api, settings, installation_id)
        self.last_start_failed = False
        self.data_folder = settings.home  # Where dockerd keeps the sandboxes' files, once checked.

    def check(self) -> None:
        """Raise Unavailable unless dockerd answers, and has gVisor."""
        with docker_call("answer"):
            info = self._api.info()
        self.data_folder = Path(info["DockerRootDir"])
        self._trace_file = runtime.check(self._settings.runtime, info.get("Runtimes") or {})
        self._tracer.check(self._trace_file)
        self._checked = True

    def images(self) -> list[str]:
        return image.names(self._api)

    def image_id(self, name: str) -> str:
        """The id of the image that a new sandbox with this image name would use."""
        return image.resolve(self._api, self._settings, name)

    def create(self, spec: SandboxSpec) -> Sandbox:
        """Start a sandbox, and wait until its agent answers."""
        try:
            sandbox = self._create(spec)
        except Exception:
            self.last_start_failed = True
            raise
        self.last_start_failed = False
        return sandbox

    def _create(self, spec: SandboxSpec) -> Sandbox:
        if not self._checked:
            self.check()
        if self._trace_file:
            self._tracer.prepare(self._trace_file)
        image_id = spec.layer or self.image_id(spec.image)
        sandbox_id = secrets.token_hex(8)
        labels = self._labels | {_SANDBOX: sandbox_id}
        try:
            with self._start_limiter.slot():
                sandbox = self._open(sandbox_id)
                sockets = self._folder / sandbox_id
                sandbox.container.start(self._settings, spec, image_id, sockets, labels)
                sandbox.wait_ready()
        except BaseException:
            self._checked = False
            with suppress(Unavailable):
                self.remove(sandbox_id)
            raise
        return sandbox

    def attach(self, sandbox_id: str) -> Sandbox:
        """A sandbox that this process or an earlier one started. It may have ended since."""
        with self._lock:
            if sandbox_id not in self._attached:
                if not self._owns(sandbox_id):
                    raise SandboxLost("The sandbox is gone; the job needs a new one.")
                try:
                    self._open(sandbox_id).reattach()
                except Unavailable:
                    self._attached.pop(sandbox_id).detach()
                    raise
            return self._attached[sandbox_id]

    def attached(self) -> list[Sandbox]:
        """The sandboxes that this process uses. It takes no lock, which a call to dockerd holds."""
        return list(self._attached.values())

    def ids(self) -> list[str]:
        """Every sandbox that has left a container or a folder, running or not."""
        labels = [f"{name}={value}" for name, value in self._labels.items()]
        with docker_call("list the sandboxes"):
            found = self._api.containers(all=True, filters={"label": labels})
        folders = filter(_ID.fullmatch, os.listdir(self._folder))
        return sorted({*folders, *(container["Labels"][_SANDBOX] for container in found)})

    def remove(self, sandbox_id: str) -> None:
        with self._lock:
            sandbox = self._attached.pop(sandbox_id, None)
        if sandbox:
            sandbox.detach()
        if sandbox or self._owns(sandbox_id):
            Container(self._api, sandbox_id).remove()
        if _ID.fullmatch(sandbox_id):
            shutil.rmtree(self._folder / sandbox_id, ignore_errors=True)

    def close(self) -> None:
        """Disconnect from all sandboxes. They keep running, so the next worker can attach."""
        with self._lock:
            while self._attached:
                self._attached.popitem()[1].detach()
            self._tracer.close()
            if self._client:
                self._client.close()
            if self._handle >= 0:
                os.close(self._handle)
            self._client, self._handle = None, -1

    @property
    def _api(self) -> APIClient:
        with self._lock:
            self._client = self._client or connect(self._settings)
            return self._client

    def _owns(self, sandbox_id: str) -> bool:
        return self._labels.items() <= Container(self._api, sandbox_id).labels().items()

    def _open(self, sandbox_id: str) -> Sandbox:
        (self._folder / sandbox_id).mkdir(mode=0o700, exist_ok=True)
        container = Container(self._api, sandbox_id)
        sandbox = Sandbox(sandbox_id, container, self._short_folder / sandbox_id, self._tracer)
        with self._lock:
            self._attached[sandbox_id] = sandbox
        return sandbox
