"""`midwatch demo`: runs an example task through the commands that a user would type."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from midwatch.model.errors import Unavailable
from midwatch.model.runs.run import Record
from midwatch.settings import load_settings
from midwatch.stack import installation, samples
from midwatch.stack.part import MIDWATCH
from midwatch.stack.state import State

TASK, WORKSPACE, REPORT = "demo-report", "demo", "reports/sales.md"


class _Terminal:
    def __init__(self, folder: Path, env: dict[str, str], *, quiet: bool) -> None:
        self._folder, self._env = folder, env
        self._output = sys.stderr if quiet else sys.stdout

    def step(self, comment: str, *args: str) -> None:
        self.print("", f"# {comment}", f"$ {shlex.join(['midwatch', *args])}")
        self._run(args, self._output)

    def query(self, *args: str) -> Any:
        return json.loads(self._run((*args, "--json"), subprocess.PIPE))

    def print(self, *lines: str) -> None:
        print(*lines, sep="\n", file=self._output, flush=True)

    def _run(self, args: tuple[str, ...], output: Any) -> bytes:
        done = subprocess.run(
            [*MIDWATCH, *args],
            cwd=self._folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            check=False,
        )
        if done.returncode:
            raise Unavailable(
                f"The demo stopped at `midwatch {args[0]}`, for the reason above; "
                "`midwatch doctor` checks each part."
            )
        return done.stdout


def run(stack: State, *, quiet: bool) -> Record:
    """Run the demo. With `quiet`, its output goes to stderr."""
    folder = Path(stack["home"], "demo")
    samples.write("demo", folder)
    # The demo approves its own task, so it must never reach a server that the user logged in to.
    with installation.demo_key(load_settings()) as key:
        login = {"MIDWATCH_URL": stack["api_url"], "MIDWATCH_API_KEY": key}
        terminal = _Terminal(folder, os.environ | login, quiet=quiet)
        record = _run_steps(terminal)
    _print_next_steps(terminal, stack, record, folder)
    return record


def _run_steps(terminal: _Terminal) -> Record:
    flag = ("-w", WORKSPACE)
    terminal.step("Files go into encrypted, versioned storage.", "files", "push", "files", *flag)
    terminal.step("A task says what may run, and what it may touch.", "apply")
    [digest] = [task["digest"] for task in terminal.query("tasks") if task["name"] == TASK]
    terminal.step("Only an approved revision runs.", "approve", TASK, "--digest", digest)
    terminal.step("The run is a Temporal workflow, and its job runs under gVisor.", "run", TASK)
    record: Record = terminal.query("runs", "--task", TASK)[0]
    terminal.step("What it changed is a new version.", "files", "log", *flag)
    terminal.step("The report.", "files", "cat", REPORT, *flag)
    return record


def _print_next_steps(terminal: _Terminal, stack: State, record: Record, folder: Path) -> None:
    commands = {
        f"midwatch show {record['id']}": "this run's record",
        "midwatch console": "a sign-in link to the console",
        "midwatch init": "start a task of your own",
        "midwatch down": "stop the stack",
    }
    terminal.print("", "Where to look next:")
    terminal.print(*(f"  {command:<28}{what}" for command, what in commands.items()))
    if stack["temporal_ui_url"]:
        terminal.print(f"  The run's steps: {stack['temporal_ui_url']}")
    terminal.print(f"  The demo's task file and code: {folder}")
    if shutil.which("midwatch") is None:
        terminal.print(f"`midwatch` is not on your PATH; it is in {Path(sys.executable).parent}.")
