"""What declared packages cost a run: `./dev bench dependencies [ROUNDS]`.

The job imports pandas and matplotlib. Its peers are an empty job, the same job on an operator's
image that has those packages, and `uv pip install` with a warm cache in the same sandbox.
"""

import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from benchmarks._bench import approved, row, seconds, spread, stack_on
from benchmarks.start import pool_is_full
from midwatch.sandbox import image
from tests.support import eventually, services, wheels
from tests.support.environments import remove_layers
from tests.support.registries import PythonIndex
from tests.support.upstreams import Upstreams

CLOCK = "date +%s.%N"
JOB = f"{CLOCK}; python3 -c 'import pandas, matplotlib.pyplot'"
DOCKERFILE = """FROM midwatch-base
COPY wheels /tmp/wheels
RUN pip install --quiet --ignore-installed --no-index /tmp/wheels/*.whl && rm -r /tmp/wheels
"""
# The first installation fills the cache.
WITH_UV = f"""cd
for venv in cold warm; do
    began=$({CLOCK})
    uv venv --quiet $venv
    uv pip install --quiet --python $venv --default-index "$INDEX" {" ".join(wheels.CHARTS)}
done
echo $began; {CLOCK}
$venv/bin/python -c 'import pandas, matplotlib.pyplot'; {CLOCK}
"""


def timed(client, task):
    """Seconds from the API call to the times that the job printed, and to its finished record."""
    asked = time.time()
    run = client.runs.start(task)["id"]
    assert client.runs.wait(run)["status"] == "succeeded", client.runs.logs(run)
    ended = time.time()
    lines = client.runs.logs(run).splitlines()
    return [float(line) - asked for line in lines if line[:1].isdigit()], ended - asked


def measure(client, stack, task, rounds):
    """One task at a time, so that the pool holds only its sandboxes."""
    starts, wholes = [], []
    for _ in range(rounds + 1):
        [first], whole = timed(client, task)
        starts.append(first)
        wholes.append(whole)
        eventually(lambda: pool_is_full(stack), timeout=180, interval=0.3)
    return starts[1:], wholes[1:]  # The first round fills the caches and the pool.


def main(rounds=15):
    times = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as name,
        services.dockerd() as dockerd,
        closing(Upstreams(Path(name))) as upstreams,
    ):
        folder, index = Path(name), PythonIndex(upstreams.host())
        index.add_folder(wheels.fetch(*wheels.CHARTS))
        shutil.copytree(wheels.fetch(*wheels.CHARTS), folder / "image" / "wheels")
        (folder / "image" / "Dockerfile").write_text(DOCKERFILE)
        tasks = {
            "empty": {"command": CLOCK},
            "own-image": {"command": JOB, "image": "charts"},
            "declared": {"command": JOB, "dependencies": {"python": wheels.CHARTS}},
            "uv": {"command": WITH_UV, "env": {"INDEX": index.url}, "allow": [index.host.name]},
        }
        settings = {"python_index": index.url, **upstreams.settings}
        for task in ("empty", "own-image", "declared"):
            with stack_on(dockerd, **settings) as stack, closing(stack.new_tenant(folder)) as cli:
                client = cli.client
                if task == "own-image":
                    image.build(stack.settings, "charts", folder / "image")
                approved(client, {task: tasks[task]})
                installing = seconds(lambda c=client, t=task: c.dependencies.wait(t))
                times[task] = measure(client, stack, task, rounds)
        with (
            stack_on(dockerd, pool_size=0, **settings) as stack,
            closing(stack.new_tenant(folder)) as cli,
        ):
            approved(cli.client, {task: tasks[task] for task in ("declared", "uv")})
            timed(cli.client, "declared")
            for _ in range(min(rounds, 3)):
                (began, installed, imported), _ = timed(cli.client, "uv")
                times["uv"].append(installed - began)
                times["uv import"].append(imported - began)
                remove_layers(stack)  # A second host differs only in having no layer yet.
                times["second host"].append(timed(cli.client, "declared")[0][0])
            remove_layers(stack)
    row("first instruction, empty job", times["declared"][0], times["empty"][0], 1.25)
    row("whole run, operator's image", times["declared"][1], times["own-image"][1], 1.25)
    print(f"{'uv pip install, warm cache':32} {spread(times['uv'])}")
    print(f"{'  and the imports':32} {spread(times['uv import'])}")
    print(f"{'first start on a second host':32} {spread(times['second host'])}")
    print(f"{'installing, at approval':32} {installing:7.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
