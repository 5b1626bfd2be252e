"""What one small run costs in CPU and in stored bytes: `./dev bench capacity [RUNS]`.

The total is the whole machine's CPU time, so nothing else should run meanwhile.
"""

import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks._bench import approved, bare_container, machine_seconds, part_seconds, stack_on
from tests.support import services

AT_A_TIME = 4
A_NIGHT, NIGHT_SECONDS = 100_000, 8 * 3600
JOB = "head -c 1024 /dev/urandom > $MIDWATCH_RUN_ID; echo done"


def database_bytes(folder):
    """By its pages, as the file's size lags behind the write-ahead log."""
    [path] = Path(folder).glob("*.db")
    with closing(sqlite3.connect(path)) as db:
        query = "SELECT page_size * (page_count - freelist_count)"
        query += " FROM pragma_page_size, pragma_page_count, pragma_freelist_count"
        return db.execute(query).fetchone()[0]


def allocated_bytes(folder):
    """By its blocks: MinIO makes a folder and a file for each object, however small that is."""
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*"))


def reading(stack, dockerd):
    folders = stack.status["data_dirs"]
    return {
        "CPU s, whole machine": machine_seconds(),
        **{f"CPU s, {part}": used for part, used in part_seconds(stack, dockerd).items()},
        "KiB, records": database_bytes(folders["records"]) / 1024,
        "KiB, Temporal": database_bytes(folders["temporal"]) / 1024,
        "KiB, bucket": allocated_bytes(Path(folders["s3"], stack.settings.s3_bucket)) / 1024,
    }


def repeat(work, times):
    with ThreadPoolExecutor(AT_A_TIME) as threads:
        return list(threads.map(work, range(times)))


def main(runs=40):
    with services.dockerd() as dockerd, stack_on(dockerd, pool_size=0) as stack:
        client = stack.operator.client
        names = [f"task-{n}" for n in range(runs + AT_A_TIME)]
        approved(client, {name: {"command": JOB, "workspace": name} for name in names})

        def run(_):
            return client.runs.wait(client.runs.start(names.pop())["id"])["status"]

        repeat(run, AT_A_TIME)  # What is loaded at first use is no cost of a run.
        before = reading(stack, dockerd)
        assert repeat(run, runs) == ["succeeded"] * runs
        after = reading(stack, dockerd)
        each = {name: (after[name] - before[name]) / runs for name in after}

        bare, began = bare_container(stack), machine_seconds()
        repeat(lambda _: bare(), runs // 2)
        peer = (machine_seconds() - began) / (runs // 2)
    for name, value in each.items():
        print(f"{name:24}{value:8.2f} a run")
    ratio = each["CPU s, whole machine"] / peer
    print(f"{'CPU s, bare container':24}{peer:8.2f} a run; ours is {ratio:.1f} times that")
    cores = 2 * A_NIGHT / NIGHT_SECONDS * each["CPU s, whole machine"]
    print(f"An estimate for {A_NIGHT:,} such runs a night: {cores:.0f} cores, half of them spare")
    for name in ("KiB, records", "KiB, Temporal", "KiB, bucket"):
        print(f"{name.replace('KiB', 'GiB'):24}{each[name] * A_NIGHT / 2**20:8.2f} a night")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
