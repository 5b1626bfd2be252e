"""What a sandbox costs: its start, its gates and its trace, each beside the same without it.

`./dev bench sandbox [ROUNDS]`. The two sides of a row alternate, in new sandboxes.
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from functools import partial

from midwatch.model.task import Gates
from midwatch.sandbox import engine, image, runtime
from midwatch.sandbox.registry import Sandboxes
from midwatch.settings import Settings
from tests.sandbox.jobs import SPEC, run
from tests.support import services

WORK = {
    "start 100 programs": "for n in {1..100}; do /bin/true; done",
    "write 5,000 files": "for n in {1..5000}; do echo $n > $n; done",
    "start Python 5 times": "for n in {1..5}; do python3 -c 'import asyncio, json, ssl'; done",
}
GATED = {
    "start 100 programs": WORK["start 100 programs"],
    "run curl 20 times": "for n in {1..20}; do curl -s file:///etc/hosts; done",
    "the same into a pipe": "for n in {1..20}; do curl -s file:///etc/hosts | cat; done",
}


def host(settings, trace):
    return closing(Sandboxes(settings.model_copy(update={"trace": trace}), "bench", trace))


def job(settings, script, trace="summary", pipe_to_shell="deny"):
    with host(settings, trace) as sandboxes:
        sandbox = sandboxes.create(SPEC)
        began = time.perf_counter()
        assert run(sandbox, script, gates=Gates(pipe_to_shell=pipe_to_shell)).code == 0
        took = time.perf_counter() - began
        assert trace == "off" or not sandbox.trace(last=True)[-1][1]["dropped"]
        sandboxes.remove(sandbox.id)
    return took


def full_lifecycle(settings):
    with host(settings, "summary") as sandboxes:
        sandboxes.remove(sandboxes.create(SPEC).id)  # The first one starts the trace's reader.
        began = time.perf_counter()
        sandbox = sandboxes.create(SPEC)
        assert run(sandbox, "true").code == 0
        sandboxes.remove(sandbox.id)
        return time.perf_counter() - began


def bare_container(settings, tag):
    (settings.docker_data / "trace.json").write_text(json.dumps(runtime.NO_TRACE))
    with closing(engine.connect(settings)) as api:
        began = time.perf_counter()
        config = api.create_host_config(runtime=settings.runtime, network_mode="none")
        container = api.create_container(tag, entrypoint="true", host_config=config)
        api.start(container)
        assert api.wait(container)["StatusCode"] == 0
        api.remove_container(container)
        return time.perf_counter() - began


def row(title, rounds, peer, *ours):
    times = zip(*([side() for side in (peer, *ours)] for _ in range(rounds)), strict=True)
    medians = [(statistics.median(each), max(each) - min(each)) for each in times]
    cells = [
        f"{mid:.3f} s ±{spread / 2:.3f} ({mid / medians[0][0]:.2f}x)" for mid, spread in medians
    ]
    print(f"{title:24}", *cells, sep="  ", flush=True)


def main(rounds="5"):
    with services.dockerd() as dockerd, tempfile.TemporaryDirectory() as home:
        settings, rounds = Settings(home=home, **dockerd.settings), int(rounds)
        bare = partial(bare_container, settings, image.ensure(settings))
        print("A bare gVisor container; a sandbox")
        row("start, `true`, remove", rounds, bare, partial(full_lifecycle, settings))
        print("With trace off; summary; all")
        for title, script in WORK.items():
            levels = (partial(job, settings, script, level) for level in ("off", "summary", "all"))
            row(title, rounds, *levels)
        print("With pipe_to_shell allowed; denied")
        for title, script in GATED.items():
            sides = (partial(job, settings, script, "summary", each) for each in ("allow", "deny"))
            row(title, rounds, *sides)


if __name__ == "__main__":
    main(*sys.argv[1:])
