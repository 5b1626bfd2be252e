"""A host is given runs no faster than it can start their sandboxes."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest

from midwatch.model.runs.run import Status
from midwatch.records import hosts
from midwatch.service.attempts import steps
from midwatch.service.attempts.executor import Executor
from midwatch.service.runs import lifecycle
from midwatch.service.tenants import accounts
from tests.support.postgres import on_both_databases
from tests.support.simulator import Simulator


@pytest.fixture
def sim(temporal, ctx, clock):
    sim = Simulator(ctx)
    sim.starts = 2
    sim.pass_time(0)
    return sim


@pytest.fixture
def busy(ctx, operator, sim):
    sim.task(tenant := accounts.create(ctx, operator, "busy", "power"))
    return tenant


def provision(sim, run_id):
    sandbox = SimpleNamespace(id=f"for-{run_id}", image_id="image")
    host = Executor(sim.ctx, "host", sandboxes=None, take_sandbox=lambda _: sandbox, gateway=None)
    steps.provision(host, sim[run_id].current)


@on_both_databases
def test_each_sandbox_that_is_ready_lets_the_next_run_in(sim, busy):
    asked = [sim.ask(busy) for _ in range(5)]
    for ready, run in enumerate(asked):
        assert sim.running() == asked[: ready + 2]
        provision(sim, run)


@on_both_databases
def test_starts_that_hang_stop_counting_after_five_seconds(sim, busy, ctx):
    asked = [sim.ask(busy) for _ in range(5)]
    for seconds, running in [(4, 2), (1, 4), (5, 5)]:
        sim.pass_time(seconds)
        lifecycle.fill_slots(ctx)
        assert sim.running() == asked[:running]


def test_another_tenant_goes_before_the_rest_of_a_burst(sim, busy, ctx, operator):
    first, *_ = [sim.ask(busy) for _ in range(10)]
    sim.task(quiet := accounts.create(ctx, operator, "quiet", "power"))
    single = sim.ask(quiet)
    provision(sim, first)
    assert (sim[single].status, sim[single].wake_at) == (Status.RUNNING, None)


def test_a_tenant_with_many_long_runs_alternates_with_a_burst(sim, busy, ctx, operator):
    sim.task(steady := accounts.create(ctx, operator, "steady", "power"))
    for _ in range(12):
        sim.ask(steady)
        sim.pass_time(5)
    first, *_ = [sim.ask(busy) for _ in range(10)]
    thirteenth = sim.ask(steady)
    assert sim[thirteenth].status is Status.QUEUED
    sim.finish(first)
    assert sim[thirteenth].status is Status.RUNNING


def test_a_run_that_waits_to_start_is_cancelled_at_once(sim, busy):
    *_, last = [sim.ask(busy) for _ in range(3)]
    sim.control("cancel", busy, last)
    assert (sim[last].status, sim[last].attempt) == (Status.CANCELLED, 0)


def test_a_real_worker_starts_two_to_a_core(stack):
    with stack.ctx.db.read() as tx:
        [host] = hosts.seen_since(tx, stack.ctx.now() - timedelta(minutes=1))
    assert host.starts == 2 * len(os.sched_getaffinity(stack.status["pids"]["worker"]))
