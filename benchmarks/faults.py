"""The fault suite's long form: `./dev bench faults [RUNS [SEED]]`.

Runs go eight at a time, and each batch meets one fault. Any broken promise ends it with an error.
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path

from midwatch.model.units import GiB
from midwatch.sandbox import engine
from midwatch.stack import layout
from tests.faults.trial import EDGES, FUSE, SERVICES, Trial
from tests.support import eventually, services
from tests.support.small_disk import small_disk, stack_on
from tests.support.stack import command_of, processes_in

BATCH = 8
HANGS = (*SERVICES, "worker")
FAULT_SECONDS = 12  # How long a hang or a full disk lasts: twice a step's heartbeat timeout.


def hang(stack, part):
    stack.kill(part, signal.SIGSTOP)
    time.sleep(FAULT_SECONDS)
    stack.kill(part, signal.SIGCONT)


def fill(disk):
    with disk.leaving(0):
        time.sleep(FAULT_SECONDS)


def faults_of(trial, disk, chance):
    """By name, each as a function of the number of runs that meet it."""

    def kill_worker(step, runs):
        return trial.kill_worker(step, chance.randint(1, EDGES[step] * runs // 2), runs)

    stack = trial.stack
    during_jobs = {f"killed {part}": partial(stack.restart, part) for part in SERVICES}
    during_jobs |= {f"hung {part}": partial(hang, stack, part) for part in HANGS}
    during_jobs["full disk"] = partial(fill, disk)
    faults = [(f"killed worker, in {step}", partial(kill_worker, step)) for step in EDGES]
    faults += [(name, partial(trial.during_jobs, fault)) for name, fault in during_jobs.items()]
    chance.shuffle(faults)
    return faults


def main(runs: int = 200, seed: int = 1) -> None:
    attempts = Counter[int]()
    with (
        tempfile.TemporaryDirectory() as top,
        services.dockerd() as dockerd,
        small_disk(Path(top), 6 * GiB) as disk,
        stack_on(disk, dockerd, FUSE) as stack,
        closing(stack.new_tenant(Path(top))) as cli,
    ):
        faults = faults_of(Trial(stack, cli.client), disk, random.Random(seed))
        for done, (name, fault) in zip(range(0, runs, BATCH), cycle(faults)):
            size, began = min(BATCH, runs - done), time.monotonic()
            attempts.update(record["attempts"] for record in fault(size))
            print(f"{done + size:4} runs  {time.monotonic() - began:5.1f} s  {name}", flush=True)
        with closing(engine.connect(stack.settings)) as docker:
            eventually(lambda: not docker.containers(all=True), timeout=300, interval=2)
        own = layout.dockerd_of(stack.settings).run_folder
        eventually(lambda: not any(b"runsc" in command_of(pid) for pid in processes_in(own)))
    print(
        f"Each of {runs} runs has one record, one version and one bill, and no container is left."
    )
    print("Runs by number of attempts:", dict(sorted(attempts.items())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
