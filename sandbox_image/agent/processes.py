"""The job's processes, as /proc shows them. Any of them may end at any moment."""

import os
from contextlib import suppress


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def descriptors(pid: int) -> dict[int, str]:
    """The target of each open descriptor: a path, or a name such as `pipe:[12]`."""
    with suppress(OSError):
        return {number: target(pid, number) for number in map(int, os.listdir(f"/proc/{pid}/fd"))}
    return {}


def target(pid: int, descriptor: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return ""


def writes_to(pid: int, descriptor: int) -> bool:
    flags = _read(pid, f"fdinfo/{descriptor}").partition("flags:")[2].split()
    return bool(flags and int(flags[0], 8) & (os.O_WRONLY | os.O_RDWR))


def command(pid: int) -> list[str]:
    return _read(pid, "cmdline").split("\0")[:-1]


def state_and_parent(pid: int) -> tuple[str, int]:
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return (fields[0], int(fields[1])) if fields else ("X", 0)


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
