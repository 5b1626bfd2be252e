"""How soon a job starts and ends, and a command answers: `./dev bench start [ROUNDS]`."""

import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from datetime import datetime
from itertools import pairwise
from statistics import median

from benchmarks._bench import approved, bare_container, row, seconds, stack_on
from midwatch.sandbox.engine import connect
from tests.support import eventually, services
from tests.support.runs import attempts_of

TASKS = {
    "clock": {"command": ["date", "+%s.%N"]},
    "empty": {"command": ["true"]},
}


def to_first_instruction(client):
    """A sandbox has the host's clock, so the job itself says when it began."""
    asked = time.time()
    run = client.runs.start("clock")["id"]
    assert client.runs.wait(run)["status"] == "succeeded"
    return float(client.runs.logs(run)) - asked


def to_record(client):
    asked = time.time()
    assert client.runs.wait(client.runs.start("empty")["id"])["status"] == "succeeded"
    return time.time() - asked


def pool_is_full(stack):
    with connect(stack.settings) as docker:
        found = docker.containers(filters={"label": "midwatch.sandbox"})
    full = len(found) == stack.settings.pool_size
    time.sleep(0.5 * full)  # Docker lists a container before its agent has started.
    return full


def print_steps(stack, client):
    """Where the time of the empty job went: each step, and the waits on Temporal between them."""
    spans = defaultdict(list)
    for record in client.runs.list(task="empty"):
        [attempt] = attempts_of(stack, record["id"])
        marks = [("admit", record["queued_at"])]
        for step, (began, ended) in attempt.steps.items():
            marks += [(step, began), ("settle" if step == "destroy" else "between steps", ended)]
        totals = defaultdict(float)
        for (name, began), (_, ended) in pairwise([*marks, ("", record["finished_at"])]):
            totals[name] += (
                datetime.fromisoformat(ended) - datetime.fromisoformat(began)
            ).total_seconds()
        for name, total in totals.items():
            spans[name].append(total)
    print(", ".join(f"{name} {median(values) * 1000:.0f} ms" for name, values in spans.items()))


def main(rounds=15):
    times = defaultdict(list)
    with services.dockerd() as dockerd:
        # With no pool, no idle sandbox slows the peers down.
        with stack_on(dockerd, pool_size=0) as stack, closing(stack.new_tenant(stack.home)) as cli:
            approved(cli.client, TASKS)
            bare, imports = bare_container(stack), [sys.executable, "-c", "import typer, httpx"]
            for _ in range(rounds + 1):
                times["bare"].append(seconds(bare))
                times["cold"].append(to_first_instruction(cli.client))
                times["imports"].append(seconds(lambda: subprocess.run(imports, check=True)))
                times["help"].append(seconds(lambda: cli("--help")))
                times["runs"].append(seconds(lambda: cli("runs")))
        with stack_on(dockerd) as stack, closing(stack.new_tenant(stack.home)) as cli:
            approved(cli.client, TASKS)
            for _ in range(rounds + 1):
                for name, measure in (("warm", to_first_instruction), ("record", to_record)):
                    times[name].append(measure(cli.client))
                    eventually(lambda: pool_is_full(stack), interval=0.3)
            print_steps(stack, cli.client)
    times = {name: values[1:] for name, values in times.items()}  # The first round fills caches.
    row("first instruction, warm pool", times["warm"], times["bare"], 0.5)
    row("first instruction, empty pool", times["cold"], times["bare"], 2)
    row("finished record, warm pool", times["record"], times["bare"], 1.25)
    row("midwatch --help", times["help"], times["imports"], 1.5)
    row("midwatch runs", times["runs"], times["imports"], 2.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
