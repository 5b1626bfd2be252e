"""What ten times the runs, tasks or files cost: `./dev bench scale [ROUNDS]`.

Each row's peer is the same work at a tenth of the size, done by a new tenant. A round does that
five times before the large one and five times after, so both sides meet as much of the noise.
"""

import os
import sys
from contextlib import closing
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks._bench import approved, row, run_all, seconds, stack_on
from tests.support import services


def runs(cli, count):
    approved(cli.client, {"empty": {"command": ["true"]}})
    return seconds(lambda: run_all(cli.client, "empty", count))


def tasks(cli, count):
    """Apply, approve and list them. Each has a schedule."""
    task = {"command": ["true"], "schedule": "0 3 29 2 *", "timezone": "Europe/Berlin"}

    def work():
        approved(cli.client, {f"task-{n}": task for n in range(count)})
        assert len(cli.client.tasks.list()) == count

    return seconds(work)


def files(cli, count):
    """Push them, run an empty job on them, and pull them."""
    for n in range(count):
        path = cli.folder / "data" / str(n // 100) / str(n % 100)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(2000))

    def work():
        cli("files", "push", "data")
        cli("run", "--approve", "--", "true")
        cli("files", "pull", "copy")

    return seconds(work)


def main(rounds=3):
    with services.dockerd() as dockerd, stack_on(dockerd, pool_size=0, host_slots=4) as stack:

        def measure(work, count):
            os.sync()  # Or this one would pay for writing back the files of the last.
            with TemporaryDirectory() as top, closing(stack.new_tenant(Path(top))) as cli:
                return work(cli, count)

        def pair(work, few):
            before = [measure(work, few) for _ in range(5)]
            many = measure(work, 10 * few)
            return many, mean(before + [measure(work, few) for _ in range(5)])

        for work, few in ((runs, 8), (tasks, 10), (files, 3000)):
            measure(work, 1)  # What is loaded at first use would flatter the ratio.
            pairs = [pair(work, few) for _ in range(rounds)]
            row(f"{10 * few:,} {work.__name__} to {few:,}", *zip(*pairs, strict=True), 10)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
