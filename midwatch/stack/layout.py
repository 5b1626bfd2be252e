"""The files in an embedded stack's home, and which services the stack runs itself.

Ports and credentials are chosen once and saved in `stack.toml`, the lowest-priority source of
settings, so every command finds them. A service that the user's settings name is not started.
"""

import json
import os
import secrets
import tomllib
from dataclasses import dataclass
from pathlib import Path

from midwatch.home import write_private
from midwatch.model.errors import Invalid, Unavailable
from midwatch.model.text.escape import decode_file
from midwatch.settings import Settings
from midwatch.stack.dockerd import Dockerd
from midwatch.stack.ports import LOOPBACK, free_port, is_free, port_of

_HEADER = "# Written by `midwatch up`. Your own settings belong in config.toml, and win.\n"
_USUAL_PORTS = {"listen": 8420, "temporal_ui_url": 8233}


@dataclass(frozen=True)
class Layout:
    home: Path
    saved: dict[str, str]

    @property
    def has_s3(self) -> bool:
        return "s3_url" in self.saved

    @property
    def has_temporal(self) -> bool:
        return "temporal_address" in self.saved

    @property
    def has_docker(self) -> bool:
        return "docker_host" in self.saved

    def data(self, part: str) -> Path:
        return self.home / part

    def log(self, part: str) -> Path:
        return self.home / "logs" / f"{part}.log"


def dockerd_of(settings: Settings) -> Dockerd:
    return Dockerd((settings.docker_data or settings.home / "docker").absolute(), settings.runtime)


def read(home: Path) -> Layout:
    path = home / "stack.toml"
    try:
        return Layout(home, tomllib.loads(decode_file(path.read_bytes(), str(path))))
    except FileNotFoundError:
        return Layout(home, {})
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{path} is damaged ({error}); remove it, and `up` recreates it.") from None


def is_chosen(settings: Settings, name: str) -> bool:
    """Whether this setting comes from the user, and not from `stack.toml` or the defaults."""
    saved = read(settings.home).saved.get(name)
    return name in settings.model_fields_set and getattr(settings, name) != saved


def arrange(settings: Settings) -> Layout:
    """Choose ports and credentials for a stopped stack. Reload the settings afterwards."""
    before, saved = read(settings.home).saved, dict[str, str]()

    # Only the default home: another home that started first would take these ports from it.
    usual = {} if os.environ.get("MIDWATCH_HOME") else _USUAL_PORTS

    def place(name: str, scheme: str = "") -> None:
        former = port_of(before[name]) if name in before else usual.get(name)
        port = former if former and is_free(former) else free_port()
        saved[name] = f"{scheme}{LOOPBACK}:{port}"

    for name in ("listen", "metrics_listen"):
        if is_chosen(settings, name):
            _require_free(name, getattr(settings, name))
        else:
            place(name)
    if not is_chosen(settings, "s3_url"):
        place("s3_url", "http://")
        for name in ("s3_access_key", "s3_secret_key"):
            saved[name] = before.get(name) or secrets.token_hex(20)
    if not is_chosen(settings, "temporal_address"):
        place("temporal_address")
        place("temporal_ui_url", "http://")
    if not is_chosen(settings, "docker_host"):
        saved["docker_host"] = dockerd_of(settings).host
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in saved.items()]
    write_private(settings.home / "stack.toml", "".join([_HEADER, *lines]).encode())
    return Layout(settings.home, saved)


def local_url(listen: str) -> str:
    """The URL at which this machine reaches a server that listens on `listen`."""
    host, _, port = listen.rpartition(":")
    reachable = {"0.0.0.0": LOOPBACK, "[::]": "[::1]"}.get(host, host)
    return f"http://{reachable}:{port}"


def _require_free(name: str, address: str) -> None:
    host, _, port = address.rpartition(":")
    variable = f"MIDWATCH_{name.upper()}"
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise Invalid(f"{variable} is {address!r}; write it like {LOOPBACK}:8420.")
    if not is_free(int(port), host.strip("[]")):
        raise Unavailable(
            f"Cannot listen on {address}: it is in use or is not a local address; free it, "
            f"or change {variable}."
        )
