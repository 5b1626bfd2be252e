"""What admission and settlement decide, in orders of events that real jobs rarely show."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from midwatch.model.errors import Invalid
from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.placement import Host
from midwatch.model.runs.run import Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import hosts, runs
from midwatch.service.runs import admission, logs, scheduler, workflow_outbox
from midwatch.service.runs.ownership import Workflow
from midwatch.service.runs.requests import enqueue, start
from midwatch.service.sync import transfer
from midwatch.service.tasks import revisions
from tests.support.clock import Clock
from tests.support.simulator import LOST, SUCCEEDED, Floor
from tests.workspaces.desk import Desk
from tests.workspaces.guests import LawlessGuest


@pytest.fixture
def overrides():
    return {"max_log": 10}


@pytest.fixture
def floor(temporal, site, tenant):
    site.now = Clock()
    floor = Floor(site)
    floor.task(tenant, params={"A": "", "B": ""})
    return floor


def fall_due(floor, tenant):
    floor.pass_time(1)
    with floor.site.db.write(tenant.id) as tx:
        run = enqueue(floor.site, tx, tenant.id, "report", Trigger.SCHEDULE, "midwatch")
    admission.admit(floor.site, Workflow(run.workflow_id, "first"), Request(tenant.name, "report"))
    return run.id


def test_overlap_queue_waits_for_every_earlier_run_and_only_one_waits(floor, tenant):
    floor.task(tenant, overlap="queue")
    older, newer = floor.ask(tenant), floor.ask(tenant)
    waiting, skipped = fall_due(floor, tenant), fall_due(floor, tenant)
    assert (floor[skipped].status, floor[skipped].reason) == ("skipped", "overlap")
    floor.finish(newer)
    assert floor.running() == [older]
    floor.finish(older)
    assert floor.running() == [waiting]


def test_overlap_replace_ends_the_earlier_run_before_it_starts(floor, tenant):
    floor.task(tenant, overlap="replace")
    old, new = fall_due(floor, tenant), fall_due(floor, tenant)
    assert floor.running() == [old]
    floor.finish(old)
    assert (floor[old].status, floor[old].reason, floor.running()) == (
        "cancelled",
        "replaced",
        [new],
    )


@pytest.mark.parametrize(("outcome", "then"), [(SUCCEEDED, "succeeded"), (LOST, "queued")])
def test_a_paused_run_neither_commits_nor_retries_until_it_is_resumed(floor, tenant, outcome, then):
    run = floor.ask(tenant)
    floor.work(run, 1)
    floor.order("pause", tenant, run)
    floor.settle(run, outcome)
    assert floor[run].status == "paused"
    floor.order("resume", tenant, run)
    floor.settle(run, outcome)
    assert floor[run].status == then


def test_the_approval_of_a_one_off_is_good_for_one_run_with_its_retries(
    floor, site, operator, tenant
):
    name = revisions.apply_one_off(
        site, operator, tenant.name, TaskSpec(command="x"), approved=True
    )["name"]
    first, meanwhile = floor.ask(tenant, name), floor.ask(tenant, name)
    floor.finish(first, outcome=LOST)
    floor.ask_again(tenant, first)
    floor.finish(first)
    later = floor.ask(tenant, name)
    assert [floor[run].reason for run in (first, meanwhile, later)] == [
        None,
        "not_approved",
        "not_approved",
    ]


def test_a_circle_is_refused_among_new_revisions_and_among_approved_ones(
    floor, site, operator, tenant
):
    def apply(**links):
        drafts = {n: revisions.Draft(TaskSpec(command="true", after=a)) for n, a in links.items()}
        return revisions.apply(site, operator, tenant.name, drafts)

    floor.task(tenant, "second", after="report")
    floor.task(tenant, "third", after="second")
    with pytest.raises(Invalid, match=r"\(third -> second -> report -> third\)"):
        apply(tail="third", report="third")
    _, turned = apply(second=None, report="third")
    with pytest.raises(Invalid, match=r"\(report -> third -> second -> report\)"):
        revisions.approve(site, operator, tenant.name, "report", turned["digest"])


def test_a_run_revoked_just_as_it_gets_its_slot_is_cancelled(floor, site, operator, tenant):
    run = floor.ask(tenant)
    revisions.revoke(site, operator, tenant.name, "report")
    floor.ask_again(tenant, run)
    assert (floor[run].status, floor[run].reason) == ("cancelled", "revoked")


def test_a_run_that_no_host_suits_any_more_is_refused_rather_than_left_waiting(floor, site, tenant):
    floor.slots = 1
    floor.pass_time(1)
    _, stranded = floor.ask(tenant), floor.ask(tenant)
    site.now.time += timedelta(seconds=1)
    with site.db.write("hosts") as tx:
        hosts.beat(tx, Host("host", 1, 1, ["default"], False, site.now()))
    scheduler.wake_stranded(site)
    assert floor[stranded].wake_at == site.now()
    floor.ask_again(tenant, stranded)
    assert "No host has 512MiB" in floor[stranded].message


def test_a_run_that_temporal_will_not_take_holds_up_no_other(floor, site, operator, tenant):
    with pytest.raises(Invalid, match="put the data in a file"):
        start(site, operator, tenant.name, "report", {"A": "é" * 32_000})
    with site.db.write(tenant.id) as tx:
        huge, plain = (
            enqueue(
                site,
                tx,
                tenant.id,
                "report",
                Trigger.API,
                "test",
                params=params,
                queued_at=site.now() + timedelta(seconds=n),
                wake_at=site.now(),
            )
            for n, params in enumerate([{"A": "x" * 3_000_000}, {}])
        )
    workflow_outbox.send_owed(site)
    with site.db.read() as tx:
        assert [runs.get(tx, run.id).wake_at is None for run in (huge, plain)] == [False, True]


def test_threads_that_meet_wake_each_run_once(floor, site, tenant, monkeypatch):
    owed = [floor.ask(tenant), floor.ask(tenant)]
    with site.db.write(tenant.id) as tx:
        for run_id in owed:
            runs.update(tx, run_id, wake_at=site.now())
    woken, sending, go_on = [], threading.Event(), threading.Event()

    async def wake(_client, run):
        woken.append(run.id)
        if not sending.is_set():
            sending.set()
            await asyncio.to_thread(go_on.wait, 10)

    monkeypatch.setattr(workflow_outbox, "_wake", wake)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(workflow_outbox.send_owed, site)
        assert sending.wait(10)
        workflow_outbox.send_owed(site)
        go_on.set()
        slow.result()
    assert woken == owed


def test_a_run_that_is_removed_while_owed_a_word_holds_up_no_other(
    floor, site, tenant, monkeypatch
):
    first, removed, last = (floor.ask(tenant) for _ in range(3))
    with site.db.write(tenant.id) as tx:
        for run_id in (first, removed, last):
            runs.update(tx, run_id, wake_at=site.now())
    woken = []

    async def wake(_client, run):
        woken.append(run.id)
        with site.db.write(tenant.id) as tx:
            tx.execute(runs.runs.delete().filter_by(id=removed))

    monkeypatch.setattr(workflow_outbox, "_wake", wake)
    workflow_outbox.send_owed(site)
    assert woken == [first, last]


def test_a_new_log_writer_goes_on_after_output_that_was_dropped(floor, site, tenant):
    attempt = floor[floor.ask(tenant)].current
    for data, offset in ((b"0123456789abc", 13), (b"def", 16)):
        writer = logs.LogWriter(site, attempt)
        assert writer.offset == offset - len(data)
        writer.write(logs.STDOUT, data, offset)
        writer.flush()
    writer.finish()
    logs.LogWriter(site, attempt).finish()
    assert (
        logs.tail(site, attempt, 999)
        == b"0123456789\nmidwatch: The log passed 10B, so 3 bytes were left out.\ndef"
    )


def test_a_follower_that_waits_starts_from_what_the_run_before_it_left(floor, site, tenant):
    floor.task(tenant, "follower", after="report")
    desk, first, guest = Desk(site, tenant), floor.ask(tenant), LawlessGuest()
    transfer.sync_in(site, floor[first].current, guest)
    guest.write("word", b"left")
    transfer.sync_out(site, floor[first].current, guest)
    floor.finish(first)
    desk.push({"word": b"newer"})

    with site.db.read() as tx:
        follower = runs.find(tx, task="follower")
    admission.admit(site, Workflow(follower.workflow_id, "1"), Request(tenant.name, "follower"))
    transfer.sync_in(site, floor[follower.id].current, guest := LawlessGuest())
    assert [b"".join(content) for _, content in guest.read_files([b"word"])] == [b"left"]
