"""SIGKILL of the worker, in each step and at a gate. benchmarks/faults.py is the long form."""

import json
import os
import random
import signal
from contextlib import closing

import pytest

from midwatch.sandbox.engine import connect
from tests.faults.trial import EDGES, FUSE, Trial
from tests.support import eventually
from tests.support.runs import printed
from tests.support.stack import Stack

SEED = os.environ.get("FAULT_SEED", "1")


@pytest.fixture(scope="module")
def fused(tmp_path_factory, dockerd):
    borrowed = {"docker_host": dockerd.docker_host, "base_image": dockerd.base_image}
    stack = Stack(tmp_path_factory.mktemp("fused"), pool_size=0, **borrowed)
    stack.cli.env |= FUSE
    with stack:
        yield stack


@pytest.fixture
def midwatch(fused, tmp_path):
    with closing(fused.new_tenant(tmp_path)) as cli:
        yield cli


@pytest.mark.parametrize("step", EDGES)
def test_a_run_survives_the_workers_death_in(step, fused, midwatch):
    edge = random.Random(SEED + step).randint(1, EDGES[step])
    [record] = Trial(fused, midwatch.client).kill_worker(step, edge)
    assert record["attempts"] == 1
    host = (fused.home / "host.id").read_text()
    with connect(fused.settings) as docker:
        assert docker.containers(all=True, filters={"label": f"midwatch.host={host}"}) == []


def test_the_same_processes_go_on_after_a_restart_one_working_and_one_at_a_gate(fused, midwatch):
    client = midwatch.client
    gated = midwatch.task(
        command="echo before; touch x; echo after", gates={"commands": {"touch *": "ask"}}
    )
    waiting = client.runs.start(gated)["id"]
    [gate] = eventually(client.gates.list)
    working = client.runs.start(
        midwatch.task(command="for n in {1..60}; do echo $n; sleep .1; done")
    )["id"]
    printed(client, working, "1\n")

    fused.restart("worker")
    assert client.gates.list() == [gate]
    client.gates.allow(gate["id"])
    for run in (waiting, working):
        record = client.runs.wait(run)
        assert (record["status"], record["attempts"]) == ("succeeded", 1)
    assert client.runs.logs(waiting) == b"before\nafter\n"
    assert client.runs.logs(working).split() == [b"%d" % n for n in range(1, 61)]


def test_sigterm_lets_a_run_finish_and_leaves_new_ones_to_the_next_worker(fused, midwatch):
    client, task = midwatch.client, midwatch.task(command="echo up; sleep 3")
    first = client.runs.start(task)["id"]
    printed(client, first, "up")
    fused.kill("worker", signal.SIGTERM)
    eventually(lambda: "draining" in fused.log("worker"))
    second = client.runs.start(task)["id"]
    finished, started = (
        client.runs.wait(first)["finished_at"],
        client.runs.wait(second)["started_at"],
    )
    ready = [
        json.loads(line)["time"]
        for line in fused.log("worker").splitlines()
        if "worker ready" in line
    ]
    assert finished < ready[-1] < started
