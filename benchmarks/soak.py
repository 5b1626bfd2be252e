"""What grows as runs go by, and what a stack uses with nothing to do: `./dev bench soak [RUNS]`."""

import os
import subprocess
import sys
import time
from contextlib import closing

from benchmarks._bench import approved, memory, part_seconds, run_all, seconds, stack_on
from midwatch.stack import system
from tests.support import services

_IDLE_SECONDS = 30


def print_idle(stack, dockerd):
    before = part_seconds(stack, dockerd)
    time.sleep(_IDLE_SECONDS)
    after = part_seconds(stack, dockerd)
    shares = {part: (after[part] - before[part]) / _IDLE_SECONDS for part in after}
    parts = ", ".join(f"{part} {share:.1%}" for part, share in shares.items())
    print(f"idle: {sum(shares.values()):.1%} of a core, goal 5% ({parts})", flush=True)


def print_state(stack, dockerd, label):
    worker = stack.status["pids"]["worker"]
    descriptors, threads = (len(os.listdir(f"/proc/{worker}/{kind}")) for kind in ("fd", "task"))
    folders = [dockerd.docker_data, stack.settings.socket_folder or stack.home / "sockets"]
    du = subprocess.run(
        system.as_root(["du", "-scxm", *map(str, folders)]), capture_output=True, text=True
    )
    print(
        f"{label}  worker {memory(worker, 'VmRSS') >> 20} MiB (peak {memory(worker) >> 20}), "
        f"{descriptors} descriptors, {threads} threads; "
        f"dockerd and sockets {du.stdout.split()[-2]} MiB",
        flush=True,
    )


def main(runs=1000):
    with (
        services.dockerd() as dockerd,
        stack_on(dockerd, host_slots=4) as stack,
        closing(stack.new_tenant(stack.home)) as cli,
    ):
        client, tenth = cli.client, runs // 10
        approved(client, {"small": {"command": "date +%N"}, "loud": {"command": "seq 1 20000000"}})
        time.sleep(10)  # Starting up is not idling.
        print_idle(stack, dockerd)

        for done in range(tenth, runs + 1, tenth):
            took = seconds(lambda: run_all(client, "small", tenth))
            print_state(stack, dockerd, f"{done:5} runs, {took / tenth:.2f} s each:")
        run_all(client, "loud", 1)
        print_state(stack, dockerd, "after a log of 161 MiB:  ")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
