"""`files push` and `pull`, and an empty job on that workspace, beside restic on the same MinIO."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from midwatch.model.units import MiB
from midwatch.stack import system
from tests.support import services
from tests.support.stack import Stack


def fill(folder):
    """10,000 files of 2 KB and one of 256 MiB. They are random, so nothing compresses."""
    for n in range(10_000):
        path = folder / f"{n // 100:02}" / f"{n % 100:02}.dat"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(2000))
    with open(folder / "large.bin", "wb") as file:
        file.writelines(os.urandom(MiB) for _ in range(256))


def restic_on(settings, bucket, cache):
    env = os.environ | {
        "RESTIC_REPOSITORY": f"s3:{settings.s3_url}/{bucket}",
        "RESTIC_PASSWORD": "benchmark",
        "RESTIC_CACHE_DIR": str(cache),
        "AWS_ACCESS_KEY_ID": settings.s3_access_key,
        "AWS_SECRET_ACCESS_KEY": settings.s3_secret_key.get_secret_value(),
    }
    return lambda *words: subprocess.run(
        ["restic", "-q", *words], env=env, check=True, stdout=subprocess.DEVNULL
    )


def one_round(stack, top, number, times):
    def timed(row, command, *words):
        os.sync()  # Or one tool would pay for writing back the other's files.
        start = time.perf_counter()
        command(*words)
        times[row].append(time.perf_counter() - start)

    data, ours, theirs = top / "data", top / "ours", top / "theirs"
    restic = restic_on(stack.settings, f"restic-{number}", top / "cache")
    restic("init")
    timed("restic push", restic, "backup", data)
    timed("restic unchanged", restic, "backup", data)
    timed("restic pull", restic, "restore", "latest", "--target", theirs)
    # A new tenant has stored nothing, as a new repository has not.
    with closing(stack.new_tenant(top)) as midwatch:
        timed("push", midwatch, "files", "push", data)
        timed("unchanged", midwatch, "files", "push", data)
        timed("pull", midwatch, "files", "pull", ours)
        subprocess.run(["diff", "-rq", "-x", ".midwatch", data, ours], check=True)
        timed("bare job", midwatch, "run", "--approve", "-w", "empty", "--", "true")
        timed("job", midwatch, "run", "--approve", "--", "true")
    for folder in (ours, theirs, data / ".midwatch"):
        shutil.rmtree(folder)


def spread(values):
    return f"{statistics.median(values):5.2f} s ({min(values):.2f} to {max(values):.2f})"


def main(rounds="5"):
    if not shutil.which("restic"):
        system.install(["restic"])
    times = defaultdict(list)
    with (
        TemporaryDirectory() as top,
        services.dockerd() as dockerd,
        # With no pool, no idle sandbox slows restic down.
        Stack(Path(top), pool_size=0, **services.embedded(dockerd)) as stack,
    ):
        fill(Path(top, "files", "data"))
        for number in range(int(rounds)):
            one_round(stack, Path(top, "files"), number, times)
    beyond = [full - bare for full, bare in zip(times["job"], times["bare job"], strict=True)]
    both = [sum(pair) for pair in zip(times["restic pull"], times["restic unchanged"], strict=True)]
    rows = [(row, times[row], times[f"restic {row}"], 1) for row in ("push", "unchanged", "pull")]
    for row, ours, theirs, goal in [*rows, ("empty job", beyond, both, 1.25)]:
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"{row:10} {spread(ours)}  restic {spread(theirs)}  ratio {ratio:.2f}, goal {goal}")


if __name__ == "__main__":
    main(*sys.argv[1:])
