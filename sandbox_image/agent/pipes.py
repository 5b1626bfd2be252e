"""Whether what a download prints is about to be run."""

import os
import time
from contextlib import suppress

from midwatch.sandbox_image.agent import commands, processes

_PATIENCE = 2.0
_LONGEST_SCRIPT = 1024 * 1024


def shell_fed_by(pid: int, argv: list[str]) -> str | None:
    """The interpreter at the end of that process's pipeline, if there is one."""
    _, parent = processes.state_and_parent(pid)
    caller = processes.command(parent)
    if commands.runs_substituted(_script(parent, caller), argv):
        return "a shell"
    deadline = time.monotonic() + _PATIENCE
    writers, seen = [pid], {pid}
    while writers:
        for reader, descriptor, command in _readers(writers.pop(), caller, deadline):
            if commands.runs_descriptor(command, descriptor):
                return commands.line(command)
            if descriptor == 0 and reader not in seen:  # A filter, such as `tee` or `gunzip`.
                seen.add(reader)
                writers.append(reader)
    return None


def _readers(writer: int, caller: list[str], deadline: float) -> list[tuple[int, int, list[str]]]:
    """Who reads its output, once that is settled.

    A shell starts a pipeline's commands one by one, each as a copy of itself. So a busy reader that
    still looks like the caller is about to become something else.
    """
    pipe = processes.target(writer, 1)
    while pipe.startswith("pipe:") and not _is_job_output(pipe):
        readers = [
            (pid, descriptor, processes.command(pid))
            for pid in processes.pids()
            for descriptor, target in processes.descriptors(pid).items()
            if target == pipe and not processes.writes_to(pid, descriptor)
        ]
        starting = not readers or any(
            (command == caller or commands.is_launcher(command))
            and (processes.state_and_parent(pid)[0] != "S" or processes.command(pid) != command)
            for pid, _, command in readers
        )
        if not starting or time.monotonic() > deadline:
            return readers
        time.sleep(0.002)
    return []


def _is_job_output(pipe: str) -> bool:
    return pipe in processes.descriptors(1).values()


def _script(pid: int, command: list[str]) -> str:
    """The text that a shell is running: its arguments, and the file that it has open."""
    text = "\n".join(command)
    for descriptor in (255, 10):  # Where bash and dash keep it.
        with suppress(OSError):
            if os.path.isfile(path := f"/proc/{pid}/fd/{descriptor}"):
                with open(path, "rb") as script:
                    text += "\n" + script.read(_LONGEST_SCRIPT).decode(errors="replace")
    return text
