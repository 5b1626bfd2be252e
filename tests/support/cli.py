"""The `midwatch` command, as a user runs it."""

import json as json_format
import os
import secrets
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import yaml

from midwatch.client import Client

PROGRAM = Path(sys.executable).with_name("midwatch")


class Cli:
    def __init__(self, folder, env, tenant=None, program=PROGRAM):
        self.program = program
        self.folder = folder
        self.env = env
        self.tenant = tenant

    def __call__(self, *arguments, json=False, code=0, input=None, env=None, **options):
        """Run a command, and check its exit code unless `code` is None.

        Gives the finished process, or with `json` what it printed.
        """
        __tracebackhide__ = True
        args = [arg if isinstance(arg, bytes) else str(arg) for arg in arguments]
        if json:
            args.insert(args.index("--") if "--" in args else len(args), "--json")
        given = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
        defaults = {"cwd": self.folder, "text": True, "timeout": 240, **given}
        done = subprocess.run(
            [self.program, *args], env=self._env(env), capture_output=True, **defaults | options
        )
        assert code in (None, done.returncode), (
            f"midwatch {args} exited {done.returncode}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        )
        return json_format.loads(done.stdout) if json else done

    def start(self, *arguments, env=None, **options):
        """Start a command in the background. Use it in a `with`."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        defaults = {"cwd": self.folder, "text": True, **pipes}
        argv = [self.program, *map(str, arguments)]
        return subprocess.Popen(argv, env=self._env(env), **defaults | options)

    def task(self, name=None, **keys):
        """Apply and approve a task with these keys, and give its name."""
        name = name or f"task-{secrets.token_hex(3)}"
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump({"tasks": {name: keys}}))
        [digest] = [t["digest"] for t in self.client.tasks.apply(path) if t["name"] == name]
        self.client.tasks.approve(name, digest)
        return name

    @cached_property
    def client(self):
        return Client(self.env["MIDWATCH_URL"], self.env["MIDWATCH_API_KEY"])

    def close(self):
        if "client" in vars(self):
            vars(self).pop("client").close()

    def _env(self, more):
        return {**os.environ, **self.env, **(more or {})}
