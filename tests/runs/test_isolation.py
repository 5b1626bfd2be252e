"""A run whose storage or workflow is broken ends with the true cause, and delays no other."""

import asyncio
import threading
from contextlib import ExitStack
from datetime import timedelta

import pytest
from structlog.testing import capture_logs

from midwatch.activities.decisions import CONCURRENCY
from midwatch.model.errors import Damaged, Invalid, Unavailable
from midwatch.records import runs
from midwatch.service.attempts.executor import Executor
from midwatch.service.background import in_background
from midwatch.service.runs import requests, settlement, workflow_outbox
from midwatch.service.sync import results, transfer
from midwatch.storage import layout
from midwatch.threads import in_thread
from midwatch.worker.host_heartbeat import HostHeartbeat
from midwatch.worker.main import run_workers, shared_worker
from midwatch.worker.reaper import Reaper
from tests.support.postgres import on_both_databases
from tests.support.simulator import FAILED
from tests.support.waiting import eventually
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.guests import FakeGuest


@pytest.fixture
def host(ctx):
    """An executor with no dockerd, and an id under which no run is placed."""

    class NoSandboxes:
        data_folder, last_start_failed = ctx.settings.home, False

        def attached(self):
            return []

        def images(self):
            return []

    return Executor(ctx, "other", NoSandboxes(), take_sandbox=None, gateway=None)


@pytest.fixture
def worker(ctx, sim):
    """The worker of `admit`, `settle` and the workflows. No host takes their other steps."""
    done = threading.Event()

    async def serve(client):
        await run_workers([shared_worker(client, ctx)], asyncio.to_thread(done.wait))

    serving = in_thread(lambda: ctx.temporal.call(serve, timeout=600))
    yield
    done.set()
    serving.result()


def delete_packs(ctx, tenant):
    stored = [found.name for found in ctx.bucket.list(layout.tenant(tenant.id))]
    ctx.bucket.delete([name for name in stored if "/packs/" in name])


def with_changes(sim, tenant):
    """A run whose job has added a file to a workspace that had one."""
    WorkspaceDriver(sim.ctx, tenant).push({"old": b"1"})
    run, guest = sim.ask(tenant), FakeGuest()
    transfer.sync_in(sim.ctx, sim[run].current, guest)
    guest.write("new", b"2")
    transfer.sync_out(sim.ctx, sim[run].current, guest)
    return run


@on_both_databases
def test_a_run_whose_files_are_damaged_fails_and_frees_its_slot(sim, ctx, tenant):
    run = with_changes(sim, tenant)
    delete_packs(ctx, tenant)
    sim.finish(run)
    assert (sim[run].status, sim[run].reason, sim.running()) == ("failed", "storage", [])
    assert sim.billed(tenant)[0] == 1


def test_a_run_on_a_damaged_workspace_fails_with_reason_storage(stack, midwatch):
    (midwatch.folder / "files").mkdir()
    (midwatch.folder / "files" / "a").write_text("1")
    midwatch("files", "push", "files")
    [tenant] = [t for t in stack.operator.client.tenants.list() if t["name"] == midwatch.tenant]
    found = stack.ctx.bucket.list(layout.tenant(tenant["id"]))
    stack.ctx.bucket.delete([each.name for each in found if "/packs/" in each.name])
    record = midwatch("run", midwatch.task(command="true"), json=True, code=125)
    assert (record["status"], record["reason"], record["attempts"]) == ("failed", "storage", 1)


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_run_that_did_not_succeed_closes_without_storage(sim, ctx, tenant, cancelled):
    run = with_changes(sim, tenant)

    def down(*_, **__):
        raise Unavailable("S3 is down.")

    ctx.bucket._send = down
    if cancelled:
        sim.control("cancel", tenant, run)
    sim.finish(run, outcome=FAILED)
    assert sim[run].status == ("cancelled" if cancelled else "failed")


def test_one_run_that_cannot_be_settled_does_not_stop_the_reaper(sim, tenant, host, monkeypatch):
    broken, other = sim.ask(tenant), sim.ask(tenant)
    sim.ctx.now.set("2025-01-15T13:00")  # Their host has not been seen for an hour.
    to_discard = results.to_discard

    def fail_for_one(store, run):
        if run.id == broken:
            raise Damaged("Broken.")
        return to_discard(store, run)

    monkeypatch.setattr(results, "to_discard", fail_for_one)
    with capture_logs() as logged:
        Reaper(host, list).end_abandoned_runs()
    assert (sim.running(), sim[other].status) == ([broken], "queued")
    assert [line["run_id"] for line in logged if line.get("error") == "Broken."] == [broken]


def test_no_writer_waits_for_a_key_that_is_slow_to_load(sim, ctx, tenant, host):
    run = sim.ask(tenant)
    ctx.keyring._keys.clear()
    loading, loaded, get = threading.Event(), threading.Event(), ctx.bucket.get

    def slow_get(name):
        loading.set()
        assert loaded.wait(60)
        return get(name)

    ctx.bucket.get = slow_get
    cancelling = in_thread(lambda: sim.control("cancel", tenant, run))
    assert loading.wait(60)
    try:
        in_thread(HostHeartbeat(host).beat).result(30)
    finally:
        loaded.set()
    cancelling.result(60)
    assert sim[run].stop


def test_an_error_in_a_future_that_nobody_reads_is_logged_with_its_run(capsys):
    in_background(lambda: 1 / 0, "run-1").exception(60)
    logged = "".join(capsys.readouterr())
    assert "run-1" in logged
    assert "ZeroDivisionError" in logged


def test_a_failed_workflow_leaves_its_cause_in_the_record(
    sim, ctx, operator, tenant, host, worker, monkeypatch
):
    def broken(*_):
        raise Invalid("The tiers file is not valid TOML.")

    monkeypatch.setattr("midwatch.service.runs.admission._next_action", broken)
    run = requests.start(ctx, operator, tenant.name, "report", {})["id"]
    eventually(lambda: sim.running())
    ctx.now.set("2025-01-15T13:00")
    eventually(lambda: Reaper(host, list).end_abandoned_runs() or sim[run].finished_at)
    assert (sim[run].status, sim[run].reason, sim[run].attempt) == ("failed", "platform", 1)
    assert sim[run].message == "Its workflow failed: The tiers file is not valid TOML."


def test_settlements_that_hang_do_not_delay_admission_or_cancelling(
    sim, ctx, operator, tenant, monkeypatch, request
):
    hanging, released, settle = [], threading.Event(), settlement.settle

    def hang(ctx, attempt, outcome):
        hanging.append(attempt)
        assert released.wait(120)
        return settle(ctx, attempt, outcome)

    monkeypatch.setattr(settlement, "settle", hang)
    # With so short a grace, each attempt finds its host dead and goes straight to `settle`.
    ctx.settings = ctx.settings.model_copy(update={"host_grace": timedelta(seconds=1)})
    request.getfixturevalue("worker")
    with ExitStack() as cleanup:
        cleanup.callback(released.set)
        for _ in range(CONCURRENCY + 2):
            requests.start(ctx, operator, tenant.name, "report", {})
        eventually(lambda: len(hanging) == CONCURRENCY)
        sim.slots = 0
        sim.pass_time(0)
        record = requests.start(ctx, operator, tenant.name, "report", {})
        eventually(lambda: sim[record["id"]].admitted_at)
        ctx.temporal.call(lambda c: c.get_workflow_handle(record["workflow_id"]).cancel())
        eventually(lambda: sim[record["id"]].status == "cancelled")


def test_a_backlog_of_signals_is_not_sent_by_admission_or_the_heartbeat(
    sim, ctx, tenant, host, monkeypatch
):
    backlog, sent = sim.ask(tenant), []
    with ctx.db.write(tenant.id) as tx:
        runs.update(tx, backlog, wake_at=ctx.now())

    async def wake(_client, run):
        sent.append(run.id)

    monkeypatch.setattr(workflow_outbox, "_wake", wake)
    HostHeartbeat(host).beat()
    sim.control("cancel", tenant, cancelled := sim.ask(tenant))
    assert sent == [cancelled]
    workflow_outbox.send_pending(ctx)
    assert sent == [cancelled, backlog]
