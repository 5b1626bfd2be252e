"""Ten tenants' tasks, all due in one second, four at a time: `./dev bench burst [ROUNDS RUNS]`."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

from benchmarks._bench import (
    approved,
    bare_container,
    machine_seconds,
    part_seconds,
    row,
    seconds,
    stack_on,
)
from tests.support import eventually, services

TENANTS, AT_A_TIME = 10, 4


def peer(stack, runs):
    bare = bare_container(stack)
    with ThreadPoolExecutor(AT_A_TIME) as threads:
        return seconds(lambda: list(threads.map(lambda _: bare(), range(runs))))


def burst(stack, dockerd, runs):
    """The seconds from the due time to the last record."""
    soon = datetime.now(UTC) + timedelta(seconds=65 + runs / 10)
    due, each = soon.replace(second=0, microsecond=0), runs // TENANTS
    task = {"command": ["true"], "schedule": f"{due.minute} {due.hour} * * *", "timezone": "UTC"}
    with ExitStack() as exits:
        clis = [exits.enter_context(closing(stack.new_tenant(stack.home))) for _ in range(TENANTS)]
        for cli in clis:
            approved(cli.client, {f"task-{n}": task for n in range(each)})
        time.sleep((due - datetime.now(UTC)).total_seconds())
        machine, before, records = machine_seconds(), part_seconds(stack, dockerd), []
        for cli in clis:
            eventually(lambda c=cli.client: len(c.runs.list()) == each, 600, interval=2)
            records += [cli.client.runs.wait(record["id"]) for record in cli.client.runs.list()]
    used = {part: now - before[part] for part, now in part_seconds(stack, dockerd).items()}
    used["sandboxes and the rest"] = machine_seconds() - machine - sum(used.values())
    print("CPU s a run:", ", ".join(f"{part} {s / runs:.2f}" for part, s in used.items()))
    assert [record["status"] for record in records] == ["succeeded"] * runs
    return (datetime.fromisoformat(max(r["finished_at"] for r in records)) - due).total_seconds()


def main(rounds=3, runs=200):
    ours, theirs = [], []
    with services.dockerd() as dockerd:
        for _ in range(rounds):
            with stack_on(dockerd, host_slots=AT_A_TIME) as stack:
                theirs.append(peer(stack, runs))  # First, while the pool is empty.
                ours.append(burst(stack, dockerd, runs))
    row(f"{runs} runs due at once, none lost", ours, theirs, 2.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
