"""The warm pool, with real sandboxes."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from midwatch.model.units import GiB, MiB
from midwatch.sandbox import start_limiter
from midwatch.sandbox.container import Container
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.types import SandboxSpec
from midwatch.worker.pool import Pool
from tests.sandbox.jobs import SPEC, run
from tests.support import eventually


@pytest.mark.parametrize("overrides", [{"pool_size": 1}])
def test_it_refills_with_new_sandboxes_and_hands_out_no_dead_one(sandboxes, host_settings):
    with closing(Pool(sandboxes, host_settings)) as pool:
        assert sandboxes.ids() == []
        cold = pool.take(SPEC)
        (waiting,) = eventually(pool.idle_ids)
        warm = pool.take(SPEC)
        assert warm.id == waiting != cold.id
        assert run(warm, "echo warm").stdout == b"warm\n"

        (dead,) = eventually(pool.idle_ids)
        sandboxes.attach(dead).container.remove()
        fresh = pool.take(SPEC)
        assert fresh.id not in (cold.id, warm.id, dead)
        assert fresh.alive()
    assert sandboxes.ids() == sorted([cold.id, warm.id, fresh.id])


@pytest.mark.parametrize("overrides", [{"pool_size": 3, "host_memory": "2GiB"}])
def test_it_warms_for_what_is_due_within_its_caps_and_then_empties(sandboxes, host_settings):
    due = [SandboxSpec("default", 600 * MiB, 1)] * 3 + [SandboxSpec("default", 4 * GiB, 1)]
    with closing(Pool(sandboxes, host_settings, linger=2)) as pool:
        (only,) = eventually(lambda: pool.expect(due) or pool.idle_ids())
        seen = set()
        eventually(lambda: seen.update(ids := sandboxes.ids()) or not ids)
        assert seen == {only}


@pytest.mark.parametrize("overrides", [{"pool_size": 8}])
def test_one_core_keeps_two_warm_whatever_the_size(sandboxes, host_settings, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    with closing(Pool(sandboxes, host_settings, linger=2)) as pool:
        eventually(lambda: pool.expect([SPEC] * 8) or len(pool.idle_ids()) == 2)
        seen = set()
        eventually(lambda: seen.update(ids := sandboxes.ids()) or not ids)
        assert len(seen) == 2


def test_a_burst_of_sandboxes_starts_two_to_a_core(open_host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: {0})
    monkeypatch.setattr(start_limiter, "_SLOT_TIMEOUT", 600)
    starting, counts, start, wait_ready = set(), [], Container.start, Sandbox.wait_ready

    def begin(container, *arguments):
        starting.add(container)
        counts.append(len(starting))
        start(container, *arguments)

    def end(sandbox):
        wait_ready(sandbox)
        starting.remove(sandbox.container)

    monkeypatch.setattr(Container, "start", begin)
    monkeypatch.setattr(Sandbox, "wait_ready", end)
    with closing(open_host()) as sandboxes, ThreadPoolExecutor(5) as threads:
        assert all(each.alive() for each in threads.map(sandboxes.create, [SPEC] * 5))
    assert max(counts) == 2


def test_starts_that_hang_release_their_slots(open_host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: {0})
    monkeypatch.setattr(start_limiter, "_SLOT_TIMEOUT", 0.1)
    with closing(open_host()) as sandboxes, ThreadPoolExecutor() as threads, ExitStack() as hung:
        for _ in range(2):
            hung.enter_context(sandboxes._start_limiter.slot())
        assert threads.submit(sandboxes.create, SPEC).result(60).alive()
