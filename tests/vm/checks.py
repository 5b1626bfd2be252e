"""The checks, which run inside the virtual machine as a user with sudo.

Python starts slowly under emulation, so they share one process and use the client where they can.
"""

import json
import subprocess
import sys
import time
import traceback
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import httpx

from midwatch.client import Client
from midwatch.home import default_home
from midwatch.stack import state
from tests.support import eventually

PASSED = "PASSED"
AFTER_REBOOT = "reboot"

_MAX_PROCESSES = 24
# An idle sandbox takes most of an emulated core, so there is no warm pool.
_CONFIG = f"pool_size = 0\nmax_processes = {_MAX_PROCESSES}\n"
_TIMEOUT = 600


def demo():
    record = json.loads(run("./dev", "demo", "--json"))
    assert (record["status"], record["attempts"]) == ("succeeded", 1), record
    assert (record["files"]["added"], record["egress"]["denied"]) == (1, 1), record


def doctor():
    print(midwatch("doctor"))


def memory():
    with Client() as client:
        record = finish(client, start(client, "dd if=/dev/zero of=/dev/null bs=1G", "128MiB"))
    assert (record["reason"], record["attempts"]) == ("out_of_memory", 1), record


def pause():
    paused_seconds = 15
    with Client() as client:
        job = start(client, "while :; do echo $EPOCHSECONDS; sleep 1; done")
        wait_for(lambda: client.runs.logs(job))
        client.runs.pause(job)
        wait_for(lambda: [each["State"] for each in docker("/containers/json")] == ["paused"])
        time.sleep(paused_seconds)
        resumed = time.time()
        client.runs.resume(job)
        wait_for(lambda: int(client.runs.logs(job).split()[-1]) > resumed)
        ticks = map(int, client.runs.logs(job).split())
        cancel(client, job)
    assert max(after - before for before, after in pairwise(ticks)) >= paused_seconds


def processes():
    script = """python3 -Sc '
import os, time
for children in range(100):
    try:
        os.fork() or time.sleep(900)
    except BlockingIOError:
        break
print(children)'"""
    with Client() as client:
        record = finish(client, start(client, script))
        assert record["status"] == "succeeded", record
        assert _MAX_PROCESSES / 2 < int(client.runs.logs(record["id"])) <= _MAX_PROCESSES


def cpus():
    with Client() as operator:
        operator.tenants.create("one-cpu", "free")
        client = operator.for_tenant("one-cpu")
        job = start(client, "spin() { while :; do :; done; }; spin & echo spinning; spin")
        wait_for(lambda: client.runs.logs(job))
        [container] = docker("/containers/json")
        pid = docker(f"/containers/{container['Id']}/json")["State"]["Pid"]
        cgroup = "/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip().split(":", 2)[2]

        def counters():
            lines = Path(cgroup, "cpu.stat").read_text().splitlines()
            return {name: int(value) for name, value in map(str.split, lines)}

        before = counters()
        wait_for(lambda: counters()["nr_throttled"] > before["nr_throttled"] + 50)
        used, periods = (counters()[name] - before[name] for name in ("usage_usec", "nr_periods"))
        max_threads = Path(cgroup, "pids.max").read_text().strip()
        cancel(client, job)
    assert used / periods < 110_000, (used, periods)  # A period is 100,000 microseconds.
    assert max_threads == str(8 * _MAX_PROCESSES + 1024)


def service():
    midwatch("service", "install")
    tick = {"command": "echo tick", "schedule": "* * * * *", "timezone": "UTC"}
    with Client() as client:
        [task] = client.tasks.apply({"tick": tick})
        client.tasks.approve("tick", task["digest"])


def reboot():
    """The second half of `service`. Nothing here starts the stack."""
    booted = datetime.now(UTC)
    wait_for(lambda: state.current(default_home()))
    with Client() as client:

        def ticked():
            succeeded = client.runs.list(task="tick", status="succeeded")
            return any(datetime.fromisoformat(r["scheduled_for"]) > booted for r in succeeded)

        wait_for(ticked)
    assert run("systemctl", "show", "--value", "--property=NRestarts", "midwatch") == "0"
    # dockerd came after the system's containerd, or it would have started a second one.
    assert len(run("pidof", "containerd").split()) == 1


CHECKS = {
    check.__name__: check for check in (demo, doctor, memory, pause, processes, cpus, service)
}


def up():
    (default_home() / "config.toml").write_text(_CONFIG)
    midwatch("up", "--detach")
    info = docker("/info")
    print(f"Linux {info['KernelVersion']}, Docker {info['ServerVersion']}")
    host = info["CgroupVersion"], info["CgroupDriver"], info["Driver"]
    assert host == ("2", "systemd", "overlay2"), host


def run(*argv):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, f"{argv} exited {done.returncode}\n{done.stdout}"
    return done.stdout.strip()


def midwatch(*arguments):
    return run(".venv/bin/midwatch", *arguments)


def docker(path):
    socket = state.current(default_home())["docker_host"].removeprefix("unix://")
    with httpx.Client(transport=httpx.HTTPTransport(uds=socket, verify=False)) as dockerd:
        return dockerd.get(f"http://docker{path}", timeout=_TIMEOUT).raise_for_status().json()


def start(client, command, memory="256MiB"):
    task = client.tasks.one_off({"command": command, "memory": memory}, approve=True)
    return client.runs.start(task["name"])["id"]


def finish(client, job):
    return client.runs.wait(job, _TIMEOUT)


def cancel(client, job):
    client.runs.cancel(job)
    record = finish(client, job)
    assert (record["status"], record["attempts"]) == ("cancelled", 1), record


def wait_for(condition):
    return eventually(condition, _TIMEOUT, interval=3)


def passes(check):
    began = time.monotonic()
    try:
        check()
    except Exception:
        traceback.print_exc()
        logs = [*default_home().glob("logs/*.log"), default_home() / "docker" / "dockerd.log"]
        subprocess.run(["tail", "--lines=15", *logs])
        subprocess.run(["sudo", "journalctl", "--no-pager", "--lines=15", "--unit=midwatch*"])
        print(f"FAILED {check.__name__}")
        return False
    print(f"{PASSED} {check.__name__} in {time.monotonic() - began:.0f} s")
    return True


def main(names):
    if names == [AFTER_REBOOT]:
        passes(reboot)
    elif passes(up):
        for name in names:
            passes(CHECKS[name])


if __name__ == "__main__":
    main(sys.argv[1:])
