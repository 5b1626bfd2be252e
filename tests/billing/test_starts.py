"""A host is given runs no faster than it can start their sandboxes."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest

from midwatch.model.runs.run import Status
from midwatch.records import hosts
from midwatch.service.attempts import steps
from midwatch.service.attempts.executor import LocalHost
from midwatch.service.runs import scheduler
from midwatch.service.tenants import accounts
from tests.billing.entries import on_both_databases
from tests.support.simulator import Floor


@pytest.fixture
def floor(temporal, site, clock):
    floor = Floor(site)
    floor.starts = 2
    floor.pass_time(0)
    return floor


@pytest.fixture
def busy(site, operator, floor):
    floor.task(tenant := accounts.create(site, operator, "busy", "power"))
    return tenant


def provision(floor, run_id):
    sandbox = SimpleNamespace(id=f"for-{run_id}", image_id="image")
    host = LocalHost(floor.site, "host", sandboxes=None, take=lambda _: sandbox, gateway=None)
    steps.provision(host, floor[run_id].current)


@on_both_databases
def test_each_sandbox_that_is_ready_lets_the_next_run_in(floor, busy):
    asked = [floor.ask(busy) for _ in range(5)]
    for ready, run in enumerate(asked):
        assert floor.running() == asked[: ready + 2]
        provision(floor, run)


@on_both_databases
def test_starts_that_hang_stop_counting_after_five_seconds(floor, busy, site):
    asked = [floor.ask(busy) for _ in range(5)]
    for seconds, running in [(4, 2), (1, 4), (5, 5)]:
        floor.pass_time(seconds)
        scheduler.follow_up(site)
        assert floor.running() == asked[:running]


def test_another_tenant_goes_before_the_rest_of_a_burst(floor, busy, site, operator):
    first, *_ = [floor.ask(busy) for _ in range(10)]
    floor.task(quiet := accounts.create(site, operator, "quiet", "power"))
    single = floor.ask(quiet)
    provision(floor, first)
    assert (floor[single].status, floor[single].wake_at) == (Status.RUNNING, None)


def test_a_tenant_with_many_long_runs_takes_turns_with_a_burst(floor, busy, site, operator):
    floor.task(steady := accounts.create(site, operator, "steady", "power"))
    for _ in range(12):
        floor.ask(steady)
        floor.pass_time(5)
    first, *_ = [floor.ask(busy) for _ in range(10)]
    thirteenth = floor.ask(steady)
    assert floor[thirteenth].status is Status.QUEUED
    floor.finish(first)
    assert floor[thirteenth].status is Status.RUNNING


def test_a_run_that_waits_to_start_is_cancelled_at_once(floor, busy):
    *_, last = [floor.ask(busy) for _ in range(3)]
    floor.order("cancel", busy, last)
    assert (floor[last].status, floor[last].attempt) == (Status.CANCELLED, 0)


def test_a_real_worker_starts_two_to_a_core(stack):
    with stack.site.db.read() as tx:
        [host] = hosts.seen_since(tx, stack.site.now() - timedelta(minutes=1))
    assert host.starts == 2 * len(os.sched_getaffinity(stack.status["pids"]["worker"]))
