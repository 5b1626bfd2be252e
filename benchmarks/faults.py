"""The fault suite's long form: `./dev bench faults [RUNS [SEED]]`.

Runs go eight at a time, and each batch meets one fault. Any broken promise ends it with an error.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path

from tests.faults.trial import EDGES, FUSE, SERVICES, Trial
from tests.support import services
from tests.support.stack import Stack

BATCH = 8


def main(runs: int = 200, seed: int = 1) -> None:
    chance, attempts = random.Random(seed), Counter[int]()
    faults = [*EDGES, *SERVICES]
    chance.shuffle(faults)
    with tempfile.TemporaryDirectory() as home, services.dockerd() as dockerd:
        stack = Stack(Path(home), **services.embedded(dockerd))
        stack.cli.env |= FUSE
        with stack, closing(stack.new_tenant(Path(home))) as cli:
            trial = Trial(stack, cli.client)
            for done, fault in zip(range(0, runs, BATCH), cycle(faults)):
                size, began = min(BATCH, runs - done), time.monotonic()
                if fault in EDGES:
                    edge = chance.randint(1, EDGES[fault] * size // 2)
                    records, what = trial.kill_worker(fault, edge, size), f"worker, in {fault}"
                else:
                    records, what = trial.during_jobs(partial(stack.restart, fault), size), fault
                attempts.update(record["attempts"] for record in records)
                print(
                    f"{done + size:4} runs  {time.monotonic() - began:5.1f} s  killed {what}",
                    flush=True,
                )
    print(f"Each of {runs} runs has one record, one version and one bill; nothing is left behind.")
    print("Runs by number of attempts:", dict(sorted(attempts.items())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
