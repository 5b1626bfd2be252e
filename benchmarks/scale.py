"""What ten times the runs, tasks or files cost: `./dev bench scale [ROUNDS]`.

Each row's peer is the same work at a tenth of the size, done by a new tenant. A round does that
five times before the large one and five times after, so both sides meet as much of the noise.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks._bench import approved, bare_container, row, run_all, seconds, stack_on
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


def control(stack):
    """The control: bare containers from a queue, with no scheduling overhead."""
    bare = bare_container(stack)

    def containers(_cli, count):
        with ThreadPoolExecutor(4) as threads:
            return seconds(lambda: list(threads.map(lambda _: bare(), range(count))))

    return containers


def compare(stack, work, few, rounds, note="", goal=10):
    def measure(count):
        os.sync()  # Or this one would pay for writing back the files of the last.
        with TemporaryDirectory() as top, closing(stack.new_tenant(Path(top))) as cli:
            return work(cli, count)

    def pair():
        before = [measure(few) for _ in range(5)]
        many = measure(10 * few)
        return many, mean(before + [measure(few) for _ in range(5)])

    measure(1)  # Warm up, or lazy loading would make the ratio look better than it is.
    pairs = [pair() for _ in range(rounds)]
    row(f"{10 * few:,} {work.__name__} to {few:,}{note}", *zip(*pairs, strict=True), goal)


def main(rounds=3):
    with services.dockerd() as dockerd:
        with stack_on(dockerd, pool_size=0, host_slots=4) as stack:
            compare(stack, runs, 8, rounds, ", 4 at a time")
            compare(stack, control(stack), 8, rounds, ", 4 at a time", goal=None)
            compare(stack, tasks, 10, 3 * rounds)  # These rounds are short, and vary more.
            compare(stack, files, 3000, rounds)
        with stack_on(dockerd, pool_size=0) as stack:  # The tenant's tier sets the limit.
            compare(stack, runs, 8, rounds, ", 25 at a time")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
