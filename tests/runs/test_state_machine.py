"""Who may change a run's state, which changes are allowed, and what races between them do."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import midwatch
from midwatch.model.errors import Conflict
from midwatch.model.runs.run import OPEN
from midwatch.model.units import GiB
from midwatch.records import runs
from midwatch.records.database import after_commit
from midwatch.service.runs import lifecycle
from tests.support.postgres import on_both_databases
from tests.support.simulator import SUCCEEDED

PACKAGE = Path(midwatch.__file__).parent


def modules_with(pattern):
    folders = [path for path in PACKAGE.iterdir() if path.is_dir() and path.name != "records"]
    found = (path for folder in folders for path in folder.rglob("*.py"))
    return {str(p.relative_to(PACKAGE)) for p in found if re.search(pattern, p.read_text())}


def test_only_the_lifecycle_writes_a_runs_state():
    writers = modules_with(r"\bruns\.(insert|update\w*|start_next_attempt|resize_queued)\(")
    assert writers == {"service/runs/lifecycle.py"}


def test_only_records_has_sql():
    assert modules_with(r"sqlalchemy|\.c\.[a-z]|\.c\n") == set()


def test_a_final_status_is_final(sim, ctx, tenant):
    assert lifecycle.TRANSITIONS.keys() == OPEN
    sim.finish(run := sim.ask(tenant))
    with pytest.raises(lifecycle.IllegalTransition), ctx.db.write(tenant.id) as tx:
        lifecycle.requeue(ctx, tx, sim[run])
    assert sim[run].status == "succeeded"


def test_work_is_done_once_after_a_commit_and_never_after_a_rollback(ctx):
    done = []
    with suppress(ZeroDivisionError), ctx.db.write("scope") as tx:
        after_commit(tx, done.append, "rolled back")
        raise ZeroDivisionError
    with ctx.db.write("scope") as tx:
        after_commit(tx, divmod, 1, 0)
        after_commit(tx, done.append, "committed")
        after_commit(tx, done.append, "committed")
        assert done == []
    assert done == ["committed"]


@on_both_databases
def test_queued_runs_are_placed_by_the_revision_that_will_run(sim, tenant):
    sim.memory, sim.slots = 9 * GiB, 0
    sim.pass_time(0)
    queued = [sim.ask(tenant) for _ in range(8)]
    sim.slots = 100
    sim.pass_time(0)
    sim.task(tenant, memory="8GiB")
    assert sim.running() == queued[:1]
    sim.task(tenant, memory="1GiB")
    assert sim.running() == queued[:2]


@on_both_databases
def test_a_placed_run_gives_up_a_slot_that_its_new_revision_does_not_fit(sim, tenant):
    sim.memory = 9 * GiB
    sim.pass_time(0)
    placed = [sim.ask(tenant) for _ in range(8)]
    sim.task(tenant, memory="8GiB")
    for run in placed:
        sim.ask_again(tenant, run)
        assert sum(sim[each].memory for each in sim.running()) <= 9 * GiB
    assert [sim[each].memory for each in sim.running()] == [8 * GiB]


@on_both_databases
def test_racing_settlements_and_cancellations_end_and_bill_each_run_once(sim, ctx, tenant):
    sim.slots = 6
    sim.pass_time(0)
    asked = [sim.ask(tenant) for _ in range(12)]
    started = sim.running()
    for run in started:
        sim.work(run, 1)

    def cancel(run):
        with suppress(Conflict):
            sim.control("cancel", tenant, run)

    actions = [partial(cancel, run) for run in asked[::2]]
    actions += [partial(sim.settle, run, SUCCEEDED) for run in started * 2]
    with ThreadPoolExecutor(len(actions)) as threads:
        list(threads.map(lambda action: action(), actions))
    assert sim.billed(tenant)[0] == 6
    assert {sim[run].status for run in started} <= {"succeeded", "cancelled"}
    with ctx.db.read() as tx:
        left = runs.open_of(tx, tenant.id)
    assert {run.id for run in left if not run.stop} == set(asked[7::2])
    assert {run.status for run in left} == {"running"}
