"""Detects a download whose output is piped into an interpreter."""

import os
import time
from contextlib import suppress
from functools import lru_cache

from midwatch.sandbox_image.agent import commands, processes, shims

_STARTUP_TIMEOUT = 2.0
_MAX_SCRIPT_BYTES = 1024 * 1024


def shell_fed_by(pid: int, output: int, argv: list[str]) -> str | None:
    """The interpreter at the end of the pipeline that starts at this descriptor, if any."""
    _, parent = processes.state_and_parent(pid)
    caller = processes.command(parent)
    if commands.runs_substituted(_script(parent, caller), argv):
        return "a shell"
    deadline = time.monotonic() + _STARTUP_TIMEOUT
    pending, seen = _pipes_at(pid, output), {pid}
    while pending:
        for reader, descriptor, command in _readers(pending.pop(), caller, deadline):
            if commands.runs_descriptor(typed := shims.real_command(command), descriptor):
                return commands.command_line(typed)
            if descriptor == 0 and reader not in seen:  # A filter, such as `tee` or `gunzip`.
                seen.add(reader)
                pending += _pipes_at(reader, 1)
    return None


def _readers(pipe: str, caller: list[str], deadline: float) -> list[tuple[int, int, list[str]]]:
    """The processes that read from the pipe, once they have finished starting."""
    while True:
        readers = [
            (pid, descriptor, processes.command(pid))
            for pid in processes.pids()
            for descriptor, target in processes.descriptors(pid).items()
            if target == pipe and not processes.writes_to(pid, descriptor)
        ]
        starting = not readers or any(_is_starting(pid, seen, caller) for pid, _, seen in readers)
        if not starting or time.monotonic() > deadline:
            return readers
        time.sleep(0.002)


def _is_starting(pid: int, command: list[str], caller: list[str]) -> bool:
    """Whether the process is about to exec another program, as a shim always is.

    A shell forks itself for each command of a pipeline. So a running reader that still has the
    caller's command line is about to exec too.
    """
    if shims.real_command(command) != command:
        return True
    return (command == caller or commands.is_launcher(command)) and (
        processes.state_and_parent(pid)[0] != "S" or processes.command(pid) != command
    )


def _pipes_at(pid: int, descriptor: int) -> list[str]:
    """The pipe at this descriptor, if it is a pipe and is not the job's own output."""
    pipe = processes.target(pid, descriptor)
    return [pipe] if pipe.startswith("pipe:") and not _is_job_output(pipe) else []


@lru_cache(maxsize=8)
def _is_job_output(pipe: str) -> bool:
    return pipe in processes.descriptors(1).values()


def _script(pid: int, command: list[str]) -> str:
    """The text that a shell is running: its arguments, and the file that it has open."""
    text = "\n".join(command)
    for descriptor in (255, 10):  # Where bash and dash keep it.
        with suppress(OSError):
            if os.path.isfile(path := f"/proc/{pid}/fd/{descriptor}"):
                with open(path, "rb") as script:
                    text += "\n" + script.read(_MAX_SCRIPT_BYTES).decode(errors="replace")
    return text
