"""Large workspaces: peak memory, what a small edit stores, and a long history, and live sync."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks._bench import memory
from midwatch.model.units import MiB, rounded_size
from tests.support import eventually, services
from tests.support.stack import Stack

MAX_MEMORY, MAX_STORED = 400 * MiB, 8 * MiB
DIGEST = "find * -type f | LC_ALL=C sort | xargs b2sum | b2sum"


def write_random(path, mebibytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(os.urandom(MiB) for _ in range(mebibytes))


def digest(folder):
    return subprocess.check_output(["sh", "-c", DIGEST], cwd=folder, text=True).strip()


def round_trip(stack, midwatch, folder, script):
    """Push, have a job change everything, and pull. Says whether memory stayed within bounds.

    The folder is removed once it is pushed, so the disk holds three times its size at most.
    """

    def step(title, *args):
        start = time.perf_counter()
        output = midwatch(*args, timeout=1800).stdout
        print(f"{folder.name}: {title} {time.perf_counter() - start:.1f} s", flush=True)
        return output

    pushed, place = digest(folder), ["-w", folder.name]
    step("push", "files", "push", folder, *place)
    shutil.rmtree(folder)
    limits, job = ["--timeout", "30m", "--memory", "2GiB"], f"{DIGEST} && {script} && {DIGEST}"
    output = step("run", "run", "--approve", *place, *limits, "--", "sh", "-c", job)
    step("pull", "files", "pull", folder, *place)
    found, left = output.splitlines()
    assert pushed == found != left == digest(folder)
    shutil.rmtree(folder)
    peaks = {part: memory(stack.status["pids"][part]) for part in ("api", "worker")}
    sizes = (f"{part} {rounded_size(peak)}" for part, peak in peaks.items())
    print(f"{folder.name}: peak memory", *sizes, flush=True)
    return max(peaks.values()) < MAX_MEMORY


def many(stack, midwatch):
    folder = midwatch.folder / "100000-files"
    for n in range(100_000):
        path = folder / f"package-{n // 5000}" / f"module-{n // 50 % 100}" / f"file-{n % 50}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(500))
    append = "import glob; [open(p, 'a').write('.') for p in glob.glob('*/*/*')]"
    return round_trip(stack, midwatch, folder, f'python3 -c "{append}"')


def large(stack, midwatch):
    folder = midwatch.folder / "4GiB-file"
    write_random(folder / "large.bin", 4096)
    # A change in every 64 KiB reaches every chunk, so the whole file is stored again.
    modify = "import os; f = os.open('large.bin', os.O_WRONLY); "
    modify += "[os.pwrite(f, bytes(8), at) for at in range(0, os.fstat(f).st_size, 65536)]"
    return round_trip(stack, midwatch, folder, f'python3 -c "{modify}"')


def edits(_stack, midwatch):
    path = midwatch.folder / "edits" / "large.bin"
    write_random(path, 256)
    midwatch.client.files.push(path.parent, workspace="edits")
    stored = {}
    for edit, offset in (("one byte changed", 100 * MiB), ("one byte appended", 256 * MiB)):
        with open(path, "r+b") as file:
            old = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), b"a" if old != b"a" else b"b", offset)
        stored[edit] = midwatch.client.files.push(path.parent, workspace="edits")["stored_bytes"]
        print(f"256 MiB file, {edit}: {rounded_size(stored[edit])} stored", flush=True)
    return all(0 < size < MAX_STORED for size in stored.values())


def history(_stack, midwatch):
    files, times = midwatch.client.files, {"short": [], "long": []}
    for workspace, versions in (("short", 1), ("long", 1000)):
        for n in range(versions):
            files.write("out/report", b"%d" % n, workspace=workspace)
    for _ in range(50):
        for workspace, taken in times.items():
            start = time.perf_counter()
            files.ls(workspace=workspace)
            taken.append(time.perf_counter() - start)
    short, long = (statistics.median(taken) * 1000 for taken in times.values())
    print(
        f"listing the head: {short:.1f} ms after 1 version, {long:.1f} ms after 1,000", flush=True
    )
    return long < 1.5 * short


def live(_stack, midwatch):
    """The job notes when each file comes, and answers with that time. One clock serves both."""
    files, inward, outward = midwatch.client.files, [], []
    script = "for n in {0..10}; do until [ -e $n ]; do sleep 0.02; done; date +%s.%N > re$n; done"
    task = midwatch.task(command=f"{script}; sleep 5", sync="live", workspace="live")
    with midwatch.start("run", task):
        for n in range(11):
            time.sleep(random.random())
            sent = time.time()
            files.write(str(n), b"", workspace="live")
            eventually(lambda n=n: f"re{n}" in (f["path"] for f in files.ls(workspace="live")))
            back, seen = time.time(), float(files.read(f"re{n}", workspace="live"))
            if n:  # The first waits for the sandbox to start.
                inward.append(seen - sent)
                outward.append(back - seen)
    print(f"live sync, slowest of 10: in {max(inward):.2f} s, out {max(outward):.2f} s", flush=True)
    return max(inward + outward) < 2


def main(*names):
    parts = [
        part for part in (many, large, edits, history, live) if not names or part.__name__ in names
    ]
    with (
        TemporaryDirectory() as top,
        services.dockerd() as dockerd,
        Stack(Path(top), pool_size=0, **services.embedded(dockerd)) as stack,
        closing(stack.new_tenant(Path(top))) as midwatch,
    ):
        missed = [part.__name__ for part in parts if not part(stack, midwatch)]
    return f"These missed their bound: {', '.join(missed)}." if missed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
