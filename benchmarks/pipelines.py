"""How soon a join starts after its last parent: `./dev bench pipelines [ROUNDS [PARENTS]]`."""

import sys
from contextlib import closing
from datetime import datetime

from benchmarks._bench import approved, row, spread, stack_on
from benchmarks.start import TASKS, pool_is_full, to_first_instruction
from tests.support import eventually, services


def to_join(client):
    """From the last parent's commit to the join's first instruction."""
    first = client.runs.start("join", pipeline=True)["id"]
    for node in client.runs.pipeline(first)["tasks"][:-1]:
        assert client.runs.wait(node["run"]["id"])["status"] == "succeeded"
    *parents, join = (node["run"] for node in client.runs.pipeline(first)["tasks"])
    assert client.runs.wait(join["id"])["status"] == "succeeded"
    committed = datetime.fromisoformat(max(parent["finished_at"] for parent in parents))
    return float(client.runs.logs(join["id"])) - committed.timestamp()


def main(rounds=5, count=50):
    parents = {f"source-{n}": {"command": f"date +%N > {n}.txt"} for n in range(count)}
    joins, alone = [], []
    with (
        services.dockerd() as dockerd,
        stack_on(dockerd) as stack,
        closing(stack.new_tenant(stack.home)) as cli,
    ):
        approved(cli.client, TASKS | parents | {"join": TASKS["clock"] | {"after": [*parents]}})
        for _ in range(rounds):
            joins.append(to_join(cli.client))
            eventually(lambda: pool_is_full(stack), interval=0.3)
            alone.append(to_first_instruction(cli.client))
        assert len(cli.client.runs.list(task="join")) == rounds
    print(f"A join of {count} starts {spread(joins)} after its last parent's commit; goal 1 s.")
    row("the same, against an API call", joins, alone, "none")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
