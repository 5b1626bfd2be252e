"""A stack to measure, the bare container to measure it against, and how a row is printed."""

import os
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from midwatch.sandbox import image
from tests.support.stack import Stack, command_of, processes_in

_TICKS = os.sysconf("SC_CLK_TCK")


@contextmanager
def stack_on(dockerd, **settings):
    borrowed = {"docker_host": dockerd.docker_host, "base_image": dockerd.base_image}
    with tempfile.TemporaryDirectory() as home, Stack(Path(home), **borrowed, **settings) as stack:
        yield stack


def bare_container(stack):
    """`docker run --rm` of `true`, with the sandboxes' own image and runtime."""
    settings = stack.settings
    argv = ["docker", "--host", settings.docker_host, "run", "--rm", "--network", "none"]
    argv += ["--runtime", settings.runtime, "--entrypoint", "true", image.ensure(settings)]
    return lambda: subprocess.run(argv, check=True)


def approved(client, tasks):
    for task in client.tasks.apply(tasks):
        client.tasks.approve(task["name"], task["digest"])


def run_all(client, task, count):
    """Ask for that many runs at once, and wait until each has succeeded."""
    started = [client.runs.start(task)["id"] for _ in range(count)]
    assert {client.runs.wait(run)["status"] for run in started} == {"succeeded"}


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def machine_seconds():
    """CPU time so far, of every process and of the kernel."""
    fields = Path("/proc/stat").read_text().split()
    user, nice, system, _idle, _waiting, irq, soft_irq = map(int, fields[1:8])
    return (user + nice + system + irq + soft_irq) / _TICKS


def part_seconds(stack, dockerd):
    """CPU time so far, of each server. Sandboxes are in none of them."""
    status, found = stack.status, {}
    pids = status["pids"] | {"supervisor": status["supervisor_pid"], "docker": dockerd.process.pid}
    for pid in processes_in(dockerd.process.run_folder):
        if b"containerd.toml" in command_of(pid):
            pids["containerd"] = pid
    for part, pid in pids.items():
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        found[part] = (int(fields[11]) + int(fields[12])) / _TICKS
    return found


def memory(pid, kind="VmHWM"):
    """In bytes: the peak, or with "VmRSS" what is resident now."""
    return int(re.search(rf"{kind}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def spread(values):
    return f"{statistics.median(values):7.3f} s ({min(values):.3f} to {max(values):.3f})"


def row(name, ours, peer, goal):
    ratio = statistics.median(ours) / statistics.median(peer)
    print(
        f"{name:32} {spread(ours)}  peer {spread(peer)}  ratio {ratio:.2f}, goal {goal}", flush=True
    )
