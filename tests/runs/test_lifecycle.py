"""What admission and settlement decide, in orders of events that real jobs rarely show."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from midwatch.model.errors import Invalid
from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.placement import HostCapacity
from midwatch.model.runs.run import Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import hosts, runs
from midwatch.service import logs
from midwatch.service.runs import admission, lifecycle, workflow_outbox
from midwatch.service.runs.lifecycle import NewRun
from midwatch.service.runs.ownership import Workflow
from midwatch.service.runs.requests import start
from midwatch.service.sync import transfer
from midwatch.service.tasks import revisions
from tests.support.postgres import on_both_databases
from tests.support.simulator import LOST, SUCCEEDED
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.guests import FakeGuest

pytestmark = on_both_databases


@pytest.fixture
def overrides():
    return {"max_log": 10}


def fall_due(sim, tenant):
    return sim.arrive(tenant, "report", Trigger.SCHEDULE)


def test_overlap_queue_waits_for_every_earlier_run_and_only_one_waits(sim, tenant):
    sim.task(tenant, overlap="queue")
    older, newer = sim.ask(tenant), sim.ask(tenant)
    waiting, skipped = fall_due(sim, tenant), fall_due(sim, tenant)
    assert (sim[skipped].status, sim[skipped].reason) == ("skipped", "overlap")
    sim.finish(newer)
    assert sim.running() == [older]
    sim.finish(older)
    assert sim.running() == [waiting]


def test_overlap_replace_ends_the_earlier_run_before_it_starts(sim, tenant):
    sim.task(tenant, overlap="replace")
    old, new = fall_due(sim, tenant), fall_due(sim, tenant)
    assert sim.running() == [old]
    sim.finish(old)
    assert (sim[old].status, sim[old].reason, sim.running()) == (
        "cancelled",
        "replaced",
        [new],
    )


@pytest.mark.parametrize(("outcome", "then"), [(SUCCEEDED, "succeeded"), (LOST, "queued")])
def test_a_paused_run_neither_commits_nor_retries_until_it_is_resumed(sim, tenant, outcome, then):
    run = sim.ask(tenant)
    sim.work(run, 1)
    sim.control("pause", tenant, run)
    sim.settle(run, outcome)
    assert sim[run].status == "paused"
    sim.control("resume", tenant, run)
    sim.settle(run, outcome)
    assert sim[run].status == then


def test_the_approval_of_a_one_off_is_good_for_one_run_with_its_retries(sim, ctx, operator, tenant):
    name = revisions.apply_one_off(
        ctx, operator, tenant.name, TaskSpec(command="x"), approved=True
    )["name"]
    first, meanwhile = sim.ask(tenant, name), sim.ask(tenant, name)
    sim.finish(first, outcome=LOST)
    sim.ask_again(tenant, first)
    sim.finish(first)
    later = sim.ask(tenant, name)
    assert [sim[run].reason for run in (first, meanwhile, later)] == [
        None,
        "not_approved",
        "not_approved",
    ]


def test_a_cycle_is_refused_among_new_revisions_and_among_approved_ones(sim, ctx, operator, tenant):
    def apply(**links):
        drafts = {
            n: revisions.TaskDraft(TaskSpec(command="true", after=a)) for n, a in links.items()
        }
        return revisions.apply(ctx, operator, tenant.name, drafts)

    sim.task(tenant, "second", after="report")
    sim.task(tenant, "third", after="second")
    with pytest.raises(Invalid, match=r"\(third -> second -> report -> third\)"):
        apply(tail="third", report="third")
    _, turned = apply(second=None, report="third")
    with pytest.raises(Invalid, match=r"\(report -> third -> second -> report\)"):
        revisions.approve(ctx, operator, tenant.name, "report", turned["digest"])


def test_a_run_revoked_just_as_it_gets_its_slot_is_cancelled(sim, ctx, operator, tenant):
    run = sim.ask(tenant)
    revisions.revoke(ctx, operator, tenant.name, "report")
    sim.ask_again(tenant, run)
    assert (sim[run].status, sim[run].reason) == ("cancelled", "revoked")


def test_a_run_that_no_host_suits_any_more_is_refused(sim, ctx, tenant, monkeypatch):
    sim.slots = 1
    sim.pass_time(1)
    _, stranded = sim.ask(tenant), sim.ask(tenant)
    ctx.now.time += timedelta(seconds=1)
    with ctx.db.write("hosts") as tx:
        hosts.put_heartbeat(tx, HostCapacity("host", 1, 1, ["default"], False, ctx.now()))
    woken = []

    async def wake(_client, run):
        woken.append(run.id)

    monkeypatch.setattr(workflow_outbox, "_wake", wake)
    admission.wake_unplaceable(ctx)
    assert woken == [stranded]
    sim.ask_again(tenant, stranded)
    assert "No host has 512MiB" in sim[stranded].message


def test_a_run_that_temporal_will_not_take_holds_up_no_other(sim, ctx, operator, tenant):
    with pytest.raises(Invalid, match="put the data in a file"):
        start(ctx, operator, tenant.name, "report", {"A": "é" * 32_000})
    with ctx.db.write(tenant.id) as tx:
        huge, plain = (
            lifecycle.enqueue(ctx, tx, NewRun(tenant.id, "report", Trigger.API, "test", params))
            for params in [{"A": "x" * 3_000_000}, {}]
        )
    sim.pass_time(5)
    workflow_outbox.send_pending(ctx)
    with ctx.db.read() as tx:
        assert [runs.get(tx, run.id).wake_at is None for run in (huge, plain)] == [False, True]


def test_threads_that_meet_wake_each_run_once(sim, ctx, tenant, monkeypatch):
    pending = [sim.ask(tenant), sim.ask(tenant)]
    with ctx.db.write(tenant.id) as tx:
        for n, run_id in enumerate(pending):
            runs.update(tx, run_id, wake_at=ctx.now() - timedelta(seconds=9 - n))
    woken, sending, go_on = [], threading.Event(), threading.Event()

    async def wake(_client, run):
        woken.append(run.id)
        if not sending.is_set():
            sending.set()
            await asyncio.to_thread(go_on.wait, 60)

    monkeypatch.setattr(workflow_outbox, "_wake", wake)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(workflow_outbox.send_pending, ctx)
        assert sending.wait(60)
        workflow_outbox.send_pending(ctx)
        go_on.set()
        slow.result()
    assert woken == pending


def test_a_run_that_is_removed_while_its_signal_is_pending_holds_up_no_other(
    sim, ctx, tenant, monkeypatch
):
    first, removed, last = (sim.ask(tenant) for _ in range(3))
    with ctx.db.write(tenant.id) as tx:
        for n, run_id in enumerate((first, removed, last)):
            runs.update(tx, run_id, wake_at=ctx.now() - timedelta(seconds=9 - n))
    woken = []

    async def wake(_client, run):
        woken.append(run.id)
        with ctx.db.write(tenant.id) as tx:
            tx.execute(runs.runs.delete().filter_by(id=removed))

    monkeypatch.setattr(workflow_outbox, "_wake", wake)
    workflow_outbox.send_pending(ctx)
    assert woken == [first, last]


def test_a_new_log_writer_goes_on_after_output_that_was_dropped(sim, ctx, tenant):
    attempt = sim[sim.ask(tenant)].current
    for data, offset in ((b"0123456789abc", 13), (b"def", 16)):
        writer = logs.LogWriter(ctx, attempt)
        assert writer.offset == offset - len(data)
        writer.write(logs.STDOUT, data, offset)
        writer.flush()
    writer.finish()
    logs.LogWriter(ctx, attempt).finish()
    assert (
        logs.tail(ctx, attempt, 999)
        == b"0123456789\nmidwatch: The log passed 10B, so 3 bytes were left out.\ndef"
    )


def test_a_follower_that_waits_starts_from_what_the_run_before_it_left(sim, ctx, tenant):
    sim.task(tenant, "follower", after="report")
    driver, first, guest = WorkspaceDriver(ctx, tenant), sim.ask(tenant), FakeGuest()
    transfer.sync_in(ctx, sim[first].current, guest)
    guest.write("word", b"left")
    transfer.sync_out(ctx, sim[first].current, guest)
    sim.finish(first)
    driver.push({"word": b"newer"})

    with ctx.db.read() as tx:
        follower = runs.find(tx, task="follower")
    admission.admit(ctx, Workflow(follower.workflow_id, "1"), Request(tenant.name, "follower"))
    transfer.sync_in(ctx, sim[follower.id].current, guest := FakeGuest())
    assert [b"".join(content) for _, content in guest.read_files([b"word"])] == [b"left"]
