"""Backups that Midwatch makes by itself."""

import fcntl
import json
import shutil
from datetime import timedelta
from functools import partial

import pytest
from pydantic import ValidationError
from temporalio.client import ScheduleOverlapPolicy

from midwatch.model.errors import Conflict, Invalid, OverLimit, Unavailable
from midwatch.model.schedules.backups import SCHEDULE_ID
from midwatch.records import backups
from midwatch.service.admin import backup, backup_schedule, regular_backup, setup
from midwatch.service.context import open_context
from midwatch.service.runs import catch_up
from midwatch.service.schedules import temporal_schedules
from midwatch.service.tenants import accounts
from midwatch.service.tenants.api_keys import INSTALLATION
from midwatch.settings import Settings
from tests.support import eventually, web
from tests.support.clock import Clock
from tests.support.postgres import on_both_databases
from tests.support.simulator import Simulator
from tests.workspaces.driver import WorkspaceDriver


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backup disk" / "midwatch"


@pytest.fixture
def overrides(folder):
    return {"backup_to": folder}


@pytest.fixture
def planned(temporal, ctx):
    """The schedule is set, for the host `host`. No worker runs its workflows."""
    ctx.now = Clock()
    backup_schedule.reconcile(ctx, "host")
    yield
    ctx.temporal.call(partial(temporal_schedules.delete, name=SCHEDULE_ID))


def configure(ctx, **values):
    ctx.settings = Settings(**dict(ctx.settings) | values)


def schedule_of(ctx):
    return ctx.temporal.call(partial(temporal_schedules.describe, name=SCHEDULE_ID))


def hour_and_host(ctx):
    schedule = schedule_of(ctx).schedule
    return schedule.spec.calendars[0].hour[0].start, json.loads(schedule.action.args[0].data)


def take(ctx, last_try=False):
    return regular_backup.take(ctx, "host", last_try=last_try)


def problem(ctx):
    return (finding := regular_backup.probe(ctx)) and finding.detail


@on_both_databases
def test_the_schedule_follows_the_settings_and_comes_back_if_it_is_lost(planned, ctx):
    assert hour_and_host(ctx) == (6, "host")
    configure(ctx, backup_schedule="30 2 * * *")
    backup_schedule.reconcile(ctx, "host")
    eventually(lambda: hour_and_host(ctx) == (2, "host"))

    async def listed(client):
        return SCHEDULE_ID in [entry.id async for entry in await client.list_schedules()]

    eventually(lambda: ctx.temporal.call(listed))
    catch_up.reconcile_schedules(ctx)
    assert schedule_of(ctx)
    ctx.temporal.call(partial(temporal_schedules.delete, name=SCHEDULE_ID))
    backup_schedule.reconcile(ctx, "host")
    assert hour_and_host(ctx) == (2, "host")

    configure(ctx, backup_to=None)
    backup_schedule.reconcile(ctx, "host")
    ctx.now.time += timedelta(days=2)
    assert (schedule_of(ctx), problem(ctx)) == (None, None)


def test_one_host_makes_the_backups_until_it_is_dead(planned, ctx, folder):
    Simulator(ctx)  # A heartbeat of `host`.
    backup_schedule.reconcile(ctx, "second")
    with pytest.raises(Invalid, match="does not make the regular backups"):
        regular_backup.take(ctx, "second", last_try=False)

    ctx.now.time += timedelta(days=2)
    configure(ctx, backup_to=None)
    backup_schedule.reconcile(ctx, "third")
    assert hour_and_host(ctx) == (6, "host")
    assert "check that host host is up" in problem(ctx)

    configure(ctx, backup_to=folder)
    backup_schedule.reconcile(ctx, "second")
    eventually(lambda: hour_and_host(ctx) == (6, "second"))


def test_a_backup_is_overdue_a_quarter_of_an_hour_after_its_time(planned, ctx):
    assert "same disk as the home" in take(ctx)["warnings"][0]
    ctx.now.set("2025-01-16T06:15")
    assert problem(ctx) is None
    ctx.now.set("2025-01-16T06:16")
    assert "due at Thu 2025-01-16 06:00 UTC has not finished" in problem(ctx)
    take(ctx)
    assert problem(ctx) is None


def test_nothing_is_written_where_the_disk_is_not_mounted(
    planned, ctx, folder, tmp_path, monkeypatch
):
    point = str(folder.parent).replace(" ", r"\040")
    fstab = tmp_path / "fstab"
    fstab.write_text(f"# A comment\nUUID=1 / ext4 defaults\nUUID=2 {point} ext4 nofail\n")
    with monkeypatch.context() as patch:
        patch.setattr(regular_backup, "_FSTAB", fstab)
        with pytest.raises(Invalid, match="but is not mounted"):
            take(ctx)
    assert not folder.parent.exists()

    take(ctx)
    shutil.rmtree(folder)
    with pytest.raises(Invalid):
        take(ctx)
    assert "The last backup is no longer in" in problem(ctx)
    assert not folder.exists()
    backup.back_up(ctx, folder)
    assert problem(ctx) is None


def test_two_never_run_at_once_and_only_the_last_try_counts_as_a_failure(planned, ctx, folder):
    take(ctx)
    (crashed := folder / "tmpabc").mkdir()
    (crashed / "records.db").touch()
    with open(folder / "backup.json") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(Unavailable, match="Another backup"):
            take(ctx)
        assert problem(ctx) is None
        with pytest.raises(Conflict):
            take(ctx, last_try=True)
        assert "failed: Another backup" in problem(ctx)
    take(ctx)
    assert not crashed.exists()


def test_a_backup_leaves_the_reserve_of_the_homes_disk(ctx, driver, folder, monkeypatch):
    driver.push({"a": b"one"})
    monkeypatch.setattr(backup.disk, "room", lambda _: 10)
    with pytest.raises(OverLimit, match="back up to another disk"):
        backup.back_up(ctx, folder)
    assert not (folder / "objects").exists()


def test_an_empty_database_does_not_replace_the_backup_of_the_lost_one(
    ctx, driver, folder, tmp_path
):
    driver.push({"a": b"one"})
    backup.back_up(ctx, folder)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    lost = Settings(**dict(ctx.settings) | {"database_url": f"sqlite:///{tmp_path}/new.db"})
    with open_context(lost) as empty:
        setup.prepare(empty)
        with pytest.raises(Conflict, match="tenants that the database has lost"):
            backup.back_up(empty, folder)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("wrong", [{"backup_to": "backups"}, {"backup_schedule": "nightly"}])
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(ValidationError, match=r"absolute path|not five fields"):
        Settings(**wrong)


def test_a_stack_backs_itself_up_reports_a_failure_and_can_be_restored(
    new_stack, settings, folder, upstreams, tmp_path
):
    stack = new_stack(backup_to=folder, stall_timeout="24s")

    def taken_at():
        with stack.ctx.db.read() as tx:
            return (plan := backups.plan(tx)) and plan.taken_at

    def trigger():
        overlap = ScheduleOverlapPolicy.BUFFER_ONE
        stack.ctx.temporal.call(
            lambda c: c.get_schedule_handle(SCHEDULE_ID).trigger(overlap=overlap)
        )

    def doctor():
        checks = stack.cli("doctor", json=True, code=None)
        return next(check for check in checks if check["part"] == "backup")

    def metrics():
        return web.get(f"{stack.status['api_url']}/metrics").text

    first = eventually(taken_at)
    tenant = accounts.create(stack.ctx, INSTALLATION, "acme", "power")
    WorkspaceDriver(stack.ctx, tenant).push({"a": b"one"})
    trigger()
    eventually(lambda: taken_at() > first)
    assert doctor()["ok"]
    assert "\nmidwatch_last_backup_timestamp_seconds 1." in metrics()

    folder.rename(moved := tmp_path / "moved")
    hook = upstreams.host().serve()
    stack.operator.client.channels.add("hook", f"jsons://{hook.name}/")
    trigger()
    eventually(lambda: problem(stack.ctx))
    assert "no longer in" in doctor()["detail"]
    assert 'midwatch_check_ok{check="backup"} 0.0' in metrics()
    eventually(lambda: any(b"no longer in" in sent.body for sent in hook.requests), timeout=90)

    shutil.copy(stack.home / "master.key", settings.master_key_path)
    with open_context(settings) as restored:
        backup.restore(restored, moved)
        assert WorkspaceDriver(restored, tenant).files() == {"a": b"one"}
        assert problem(restored) is None
