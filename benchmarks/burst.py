"""Ten tenants' tasks, all due in one second, four at a time: `./dev bench burst [RUNS]`."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

from benchmarks._bench import approved, bare_container, row, seconds, stack_on
from tests.support import eventually, services

TENANTS, AT_A_TIME = 10, 4


def main(runs=200):
    with (
        services.dockerd() as dockerd,
        stack_on(dockerd, host_slots=AT_A_TIME) as stack,
        ExitStack() as exits,
    ):
        bare = bare_container(stack)
        with ThreadPoolExecutor(AT_A_TIME) as pool:
            peer = seconds(lambda: list(pool.map(lambda _: bare(), range(runs))))

        due = (datetime.now(UTC) + timedelta(seconds=65 + runs / 10)).replace(
            second=0, microsecond=0
        )
        task = {
            "command": ["true"],
            "schedule": f"{due.minute} {due.hour} * * *",
            "timezone": "UTC",
        }
        clients = [
            exits.enter_context(closing(stack.new_tenant(stack.home))).client
            for _ in range(TENANTS)
        ]
        for client in clients:
            approved(client, {f"task-{n}": task for n in range(runs // TENANTS)})
        time.sleep((due - datetime.now(UTC)).total_seconds())

        records = []
        for client in clients:
            eventually(lambda c=client: len(c.runs.list()) == runs // TENANTS, 600, interval=2)
            records += [client.runs.wait(record["id"]) for record in client.runs.list()]
    assert [record["status"] for record in records] == ["succeeded"] * runs
    ours = datetime.fromisoformat(max(record["finished_at"] for record in records)) - due
    row(f"{runs} runs due at once, none lost", [ours.total_seconds()], [peer], 2.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
