"""What the host's kernel says about its memory and load."""

import os
from dataclasses import dataclass
from pathlib import Path

_OVERLOADED = 8  # Runnable processes per core, averaged over a minute.
_MEMORY_LEFT = 0.03  # With less than this share available, the kernel may kill any process.


@dataclass(frozen=True)
class Memory:
    oom_kills: int  # Since boot, in any cgroup.
    exhausted: bool


def memory() -> Memory:
    sizes = _counters("/proc/meminfo")
    exhausted = sizes["MemAvailable:"] < _MEMORY_LEFT * sizes["MemTotal:"]
    return Memory(_counters("/proc/vmstat").get("oom_kill", 0), exhausted)


def total_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def overload() -> str | None:
    """A description of the load, if it is too high for a sandbox to answer in time."""
    load, cores = os.getloadavg()[0], os.cpu_count() or 1
    return f"load {load:.0f} on {cores} cores" if load > _OVERLOADED * cores else None


def _counters(path: str) -> dict[str, int]:
    lines = map(str.split, Path(path).read_text().splitlines())
    return {name: int(value) for name, value, *_ in lines}
