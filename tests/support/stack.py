"""A real `midwatch up --detach`, and the means to break it."""

import json
import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from midwatch.model.access import Role
from midwatch.service.context import open_context
from midwatch.service.tenants import accounts, api_keys
from midwatch.settings import Settings
from midwatch.stack import layout, state, system
from tests.support.cli import Cli
from tests.support.waiting import eventually


class Stack:
    """Keyword arguments are settings, which `up` gets as variables. None leaves one out.

    Naming `s3_url`, `temporal_address`, `docker_host` or `database_url` makes the stack use that
    service instead of its own; so two stacks that name the same ones are two hosts of one system.
    """

    def __init__(self, home, **settings):
        self.home = home
        self._chosen = {name: value for name, value in settings.items() if value is not None}
        self._exits = ExitStack()
        env = {f"MIDWATCH_{name.upper()}": _text(value) for name, value in self._chosen.items()}
        self.cli = Cli(home, env | {"MIDWATCH_HOME": str(home)})  # As the operator on the server.

    def __enter__(self):
        try:
            self.up()
        except BaseException:
            self.down()
            raise
        return self

    def __exit__(self, *_):
        self.down()

    def up(self):
        """Also waits, on a stack that is up, until API and worker serve again."""
        return self.cli("up", "--detach", json=True, timeout=1500)

    def down(self):
        self._exits.close()
        for name in ("ctx", "operator"):
            vars(self).pop(name, None)
        self.cli("down")

    @property
    def status(self):
        """What `midwatch status --json` prints."""
        return state.current(self.home)

    @property
    def settings(self):
        return Settings(home=self.home, **self._chosen)

    @cached_property
    def ctx(self):
        """For looking behind the API: the stack's database, bucket and Temporal."""
        return self._exits.enter_context(open_context(self.settings))

    @cached_property
    def operator(self):
        """An operator's CLI, with a `client`."""
        return self._exits.enter_context(closing(self.cli_for(Role.OPERATOR)))

    def new_tenant(self, folder, tier="power", role=Role.OWNER):
        name = f"tenant-{secrets.token_hex(4)}"
        accounts.create(self.ctx, api_keys.INSTALLATION, name, tier)
        return self.cli_for(role, name, folder)

    def cli_for(self, role, tenant=None, folder=None):
        key = api_keys.create(self.ctx, api_keys.INSTALLATION, tenant, Role(role))["key"]
        env = {"MIDWATCH_URL": self.status["api_url"], "MIDWATCH_API_KEY": key}
        return Cli(folder or self.home, env, tenant)

    def log(self, part):
        path = layout.read(self.home).log(part)
        return (layout.dockerd_of(self.settings).log if part == "docker" else path).read_text()

    def kill(self, part, number=signal.SIGKILL):
        """Signal `worker`, `api`, `temporal`, `s3` or `docker`, and give its pid."""
        pid = eventually(lambda: self.status["pids"][part])
        _kill([pid], number, root=part == "docker")
        return pid

    def restart(self, part, number=signal.SIGKILL):
        """Kill a part, and wait until the supervisor has it serving again."""
        pid = self.kill(part, number)
        eventually(lambda: self.status["pids"][part] not in (pid, None), timeout=120)
        if part == "docker":
            layout.dockerd_of(self.settings).wait_ready()
        self.up()

    def cut_power(self):
        """Kill at once every process of the stack's own, sandboxes too, and clean up nothing."""
        status = self.status
        pids = [status["supervisor_pid"], *filter(None, status["pids"].values())]
        if own_docker := bool(status["data_dirs"]["docker"]):
            dockerd = layout.dockerd_of(self.settings)
            pids = [dockerd.supervisor_pid, *pids, *processes_in(dockerd.run_folder)]
        _kill(pids, signal.SIGKILL, root=own_docker)
        eventually(lambda: not any(map(command_of, pids)))


def _text(value):
    return json.dumps(value) if isinstance(value, dict | bool) else str(value)


def _kill(pids, number, *, root):
    argv = ["sh", "-c", f'kill -{int(number)} "$@"', "-", *map(str, pids)]
    subprocess.run(system.as_root(argv) if root else argv, capture_output=True, check=False)


def processes_in(run_folder):
    """containerd, its shims and runsc: each has its dockerd's own folder among its arguments."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    return [pid for pid in pids if os.fsencode(f"{run_folder}/exec/") in command_of(pid)]


def command_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""
