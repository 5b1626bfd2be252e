import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest

from midwatch.model.errors import Conflict, NotFound
from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.run import Trigger
from midwatch.model.schedules.cron import Schedule
from midwatch.model.task import TaskSpec
from midwatch.model.units import MiB
from midwatch.records import runs, schedules
from midwatch.service.admin import backup
from midwatch.service.audit import audit_entries, verification
from midwatch.service.billing import storage_meter
from midwatch.service.retention import expiry, growth
from midwatch.service.runs import admission, requests, scheduled
from midwatch.service.runs.ownership import Workflow
from midwatch.service.tasks import review, revisions
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import verify
from tests.retention.stored import DAY, apply_skill, column, new_skill, objects, rows, run_printing
from tests.support.postgres import on_both_databases
from tests.workspaces.driver import WorkspaceDriver


@pytest.fixture
def acme(ctx, operator, sim):
    return accounts.create(ctx, operator, "acme", "brief")


@pytest.fixture
def expire(ctx, monkeypatch):
    """Runs the job, and fails on an error that it would only log."""

    def fail(error, **_):
        raise error

    monkeypatch.setattr("midwatch.service.background.log_failure", fail)
    return lambda: expiry.remove_expired(ctx)


@on_both_databases
def test_old_runs_go_with_all_their_parts_and_the_rest_stays(
    ctx, operator, sim, acme, expire, monkeypatch
):
    monkeypatch.setattr(expiry, "BATCH", 2)
    monkeypatch.setattr(expiry, "SEGMENTS_PER_TRANSACTION", 1)
    other = accounts.create(ctx, operator, "other", "power")
    sim.task(acme)
    sim.task(other)
    old = [run_printing(sim, acme, b"old") for _ in range(7)]
    kept = {run_printing(sim, other, b"for ever"), still_open := sim.ask(acme)}
    sim.pass_time(31 * DAY)
    kept.add(run_printing(sim, acme, b"recent"))
    bills = rows(ctx, "ledger")

    with ThreadPoolExecutor(3) as workers:
        list(workers.map(lambda _: expire(), range(3)))
    expire()

    assert column(ctx, "runs", "id") == column(ctx, "attempts", "run_id") == kept
    assert column(ctx, "audit", "run_id") == {*kept, None}
    assert len(objects(ctx, acme, "blobs")) == len(objects(ctx, other, "blobs")) == 1
    assert storage_meter.allowance(ctx, operator, "acme")["storage_bytes"] == len(b"recent")
    assert rows(ctx, "ledger") == bills == 9
    assert verification.verify(ctx, operator, "acme")["problems"] == []
    entries = audit_entries.listing(ctx, operator, "acme", kind="retention")["items"]
    assert sum(entry["detail"]["runs"] for entry in entries) == 7
    with pytest.raises(NotFound, match="older than the tier's keep_runs"):
        requests.get(ctx, operator, "acme", old[0])
    sim.finish(still_open)


@on_both_databases
def test_revisions_skills_and_one_off_tasks_go_once_nothing_has_them(
    ctx, operator, sim, acme, expire
):
    def one_off(command):
        spec = TaskSpec(command=command)
        return revisions.apply_one_off(ctx, operator, "acme", spec, approved=True)

    apply_skill(ctx, acme, new_skill(10), approve=True)
    sim.finish(sim.ask(acme))
    running = apply_skill(ctx, acme, new_skill(10), approve=True)
    sim.ask(acme)
    approved = apply_skill(ctx, acme, new_skill(10), approve=True)
    apply_skill(ctx, acme, new_skill(10))
    pending = apply_skill(ctx, acme, new_skill(10))
    sim.finish(sim.ask(acme, one_off("has run")["name"]))
    waiting = one_off("has not run")
    expire()
    assert (rows(ctx, "revisions"), rows(ctx, "tasks")) == (7, 3)

    sim.pass_time(31 * DAY)
    expire()
    assert column(ctx, "revisions", "digest") == {running, approved, pending, waiting["digest"]}
    assert column(ctx, "tasks", "name") == {"report", waiting["name"]}
    assert len(objects(ctx, acme, "blobs")) == 3
    review.review(ctx, operator, "acme", "report")


@on_both_databases
def test_old_versions_go_but_not_while_a_backup_needs_them(
    ctx, operator, expire, monkeypatch, tmp_path
):
    driver = WorkspaceDriver(ctx, acme := accounts.create(ctx, operator, "acme", "brief"))
    apply_skill(ctx, acme, new_skill(10))
    apply_skill(ctx, acme, new_skill(10))
    driver.push({"a": os.urandom(MiB)})
    job = driver.start()
    job.guest.write("a", b"newest")
    job.end()
    later, listing = ctx.now() + timedelta(days=31), ctx.bucket.list
    monkeypatch.setattr(ctx, "now", lambda: later)

    def expire_then_list(prefix=""):
        if not prefix:  # The backup has copied the records, and no object yet.
            expire()
            assert column(ctx, "versions", "number") == {2}
        return listing(prefix)

    monkeypatch.setattr(ctx.bucket, "list", expire_then_list)
    copied = backup.back_up(ctx, tmp_path / "backup")
    assert (copied["warnings"], copied["bytes"] > MiB) == ([], True)

    monkeypatch.setattr(ctx.bucket, "list", listing)
    expire()
    assert sum(pack.size for pack in objects(ctx, acme, "packs")) < 2000
    assert len(objects(ctx, acme, "versions")) == len(objects(ctx, acme, "blobs")) == 1
    assert driver.files() == {"a": b"newest"}
    assert verify.verify(*driver.at)["problems"] == []


def test_a_due_time_gets_no_second_run_and_none_loses_its_first(ctx, sim, acme, expire):
    sim.task(acme)
    with ctx.db.write(acme.id) as tx:
        schedules.begin_windows(tx, acme.id, {"report": Schedule("0 * * * *", "UTC")}, ctx.now())
        [window] = schedules.windows_of(tx, acme.id, "report")
    unrecorded, due = window.cursor, window.cursor + timedelta(hours=1)
    sim.pass_time(7200)
    sim.finish(sim.arrive(acme, "report", Trigger.SCHEDULE, due_at=due))
    sim.pass_time(31 * DAY)

    def has_record(time):
        with ctx.db.read() as tx:
            return scheduled.has_record(tx, acme.id, "report", time)

    expire()
    assert (rows(ctx, "runs"), has_record(unrecorded)) == (1, False)
    with ctx.db.write(acme.id) as tx:
        schedules.advance(tx, window, following := due + timedelta(hours=1))
    expire()
    assert (rows(ctx, "runs"), has_record(due), has_record(following)) == (0, True, False)


def test_an_id_or_a_late_workflow_starts_no_second_run(ctx, operator, sim, acme, expire):
    sim.task(acme)
    run = requests.start(ctx, operator, "acme", "report", {}, key="invoice-1")
    sim.control("cancel", acme, run["id"])
    sim.pass_time(31 * DAY)
    expire()
    admission.admit(ctx, Workflow(run["workflow_id"], "late"), Request("acme", "report"))
    assert column(ctx, "runs", "id") == {run["id"]}

    expire()
    with pytest.raises(Conflict, match=f"already started run {run['id']}"):
        requests.start(ctx, operator, "acme", "report", {}, key="invoice-1")
    with ctx.db.read() as tx:
        assert runs.matching(tx, tenant_id=acme.id) == []


def test_the_growth_report_suggests_what_fits_on_the_disk(ctx, operator, sim, acme, monkeypatch):
    assert growth.report(ctx, bucket_in_home=True) == "nothing was added lately"
    sim.task(acme)
    run_printing(sim, acme, bytes(2 * MiB - 44 * 1024))
    sim.pass_time(2 * DAY)
    assert growth.report(ctx, bucket_in_home=True).startswith("about 1.0 MiB a day is added")
    assert "every tier in use sets" in growth.report(ctx, bucket_in_home=True)

    accounts.create(ctx, operator, "other", "power")
    disk = SimpleNamespace(free=ctx.settings.disk_reserve + 100 * MiB)
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    advice = growth.report(ctx, bucket_in_home=True)
    assert "fills the disk in 100 days" in advice
    assert 'keep_runs = "30d" and keep_versions = "30d" for power ' in advice
    assert "over ten years" in growth.report(ctx, bucket_in_home=False)
