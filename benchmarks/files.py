"""`files push` and `pull`, and an empty job on that workspace, beside restic on the same MinIO."""

import os
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks._bench import row, seconds
from midwatch.model.units import MiB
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
    return lambda *args: subprocess.run(
        ["restic", "-q", *args], env=env, check=True, stdout=subprocess.DEVNULL
    )


def one_round(stack, top, number, times):
    def timed(name, command, *args):
        os.sync()  # Or one tool would pay for writing back the other's files.
        times[name].append(seconds(lambda: command(*args)))

    def both(name, our_args, their_args):
        """Alternate the order: in a virtual machine, just-freed memory is quicker to reuse."""
        sides = [(f"restic {name}", restic, *their_args), (name, midwatch, "files", *our_args)]
        for side in reversed(sides) if number % 2 else sides:
            timed(*side)

    data, ours, theirs = top / "data", top / "ours", top / "theirs"
    restic = restic_on(stack.settings, f"restic-{number}", top / "cache")
    restic("init")
    (data / ".midwatch").mkdir()  # Now, or restic would find the folder's time changed.
    # A new tenant has stored nothing, as a new repository has not.
    with closing(stack.new_tenant(top)) as midwatch:
        both("push", ["push", data], ["backup", "--exclude", ".midwatch", data])
        both("unchanged", ["push", data], ["backup", "--exclude", ".midwatch", data])
        both("pull", ["pull", ours], ["restore", "latest", "--target", theirs])
        subprocess.run(["diff", "-rq", "-x", ".midwatch", data, ours], check=True)
        timed("bare job", midwatch, "run", "--approve", "-w", "empty", "--", "true")
        timed("job", midwatch, "run", "--approve", "--", "true")
    for folder in (ours, theirs, data / ".midwatch"):
        shutil.rmtree(folder)


def main(rounds=8):
    times = defaultdict(list)
    with (
        TemporaryDirectory() as top,
        services.dockerd() as dockerd,
        # With no pool, no idle sandbox slows restic down.
        Stack(Path(top), pool_size=0, **services.embedded(dockerd)) as stack,
    ):
        fill(Path(top, "files", "data"))
        for number in range(rounds):
            one_round(stack, Path(top, "files"), number, times)
    beyond = [full - bare for full, bare in zip(times["job"], times["bare job"], strict=True)]
    both = [sum(pair) for pair in zip(times["restic pull"], times["restic unchanged"], strict=True)]
    for name in ("push", "unchanged", "pull"):
        row(name, times[name], times[f"restic {name}"], 1)
    row("empty job", beyond, both, 1.25)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
