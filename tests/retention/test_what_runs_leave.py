"""Events, model calls, transcripts, backfills and deliveries: kept while in use, and no longer."""

from datetime import date, timedelta
from decimal import Decimal

import pytest

from midwatch.model.errors import Conflict, OverLimit
from midwatch.model.units import KiB
from midwatch.records import model_calls, notifications, storage_use, triggers
from midwatch.records.schema import metadata
from midwatch.service import disk, events, transcripts
from midwatch.service.admin import backup
from midwatch.service.billing import storage_meter
from midwatch.service.context import open_context
from midwatch.service.pipelines import backfilling, pipeline_runs
from midwatch.service.retention import expiry, growth
from midwatch.service.tenants import accounts, suspension
from midwatch.service.triggers import webhooks
from midwatch.service.workspaces import prune
from tests.pipelines.conftest import NIGHTLY, flow
from tests.retention.stored import DAY, column, objects, rows
from tests.retention.test_expiry import expire
from tests.support.postgres import on_both_databases
from tests.support.simulator import FAILED
from tests.workspaces.driver import WorkspaceDriver

__all__ = ["expire", "flow"]

TURN = b'{"entry": {"role": "user", "text": "hello"}}\n'


@pytest.fixture
def tenant(ctx, operator):
    accounts.bootstrap(ctx)
    return accounts.create(ctx, operator, "acme", "brief")


@pytest.fixture
def post(flow):
    """A webhook starts a run, which calls a model three times and ends."""
    ctx = flow.ctx
    flow.apply(hooked={"triggers": {"webhook": True}})
    webhooks.reveal(*flow.owner, "hooked", rotate=False)

    def post(delivery_id=None, body=b"{}"):
        with ctx.db.read() as tx:
            hook = triggers.hook(tx, task="hooked")
        run_id = webhooks.start(ctx, hook, delivery_id, body)
        flow.admit()
        for run in flow.runs(id=run_id, finished_at=None):
            transcripts.append(ctx, run.current, TURN)
            with ctx.db.write(run.tenant_id) as tx:
                for number in (1, 2, 3):
                    model_calls.put(tx, model_calls.CallRow(run.id, number, 1, ctx.now(), "", ""))
                model_calls.set_month_of_task(tx, run, f"{ctx.now():%Y-%m}", Decimal(1), Decimal(1))
        flow.drain()
        return run_id

    return post


def stored(ctx, tenant):
    with ctx.db.read() as tx:
        return storage_use.stored_bytes(tx, tenant.id)


def tables_with_rows(ctx):
    return {name for name in metadata.tables if rows(ctx, name)}


@on_both_databases
def test_nothing_of_a_webhooks_runs_stays_for_ever(ctx, tenant, flow, post, expire, monkeypatch):
    monkeypatch.setattr(expiry, "_CALLS_PER_TRANSACTION", 2)
    monkeypatch.setattr(expiry, "EVENT_BYTES_PER_TRANSACTION", 1)
    before = tables_with_rows(ctx)
    first, _ = post("one"), post("two")
    flow.sim.pass_time(31 * DAY)
    expire()
    assert (stored(ctx, tenant), objects(ctx, tenant, "blobs")) == (0, [])
    assert (post("one"), rows(ctx, "runs")) == (first, 0), "the sender may still be retrying"

    flow.sim.pass_time(31 * DAY)
    expire()
    one_row_a_tenant = {"audit_trims", "log_totals", "retention", "turns"}
    assert tables_with_rows(ctx) - before - one_row_a_tenant <= {"ledger", "totals", "feed"}


def test_a_tasks_spend_outlasts_its_runs_within_the_month(ctx, flow, post, expire):
    post()
    flow.sim.pass_time(31 * DAY)
    post()
    flow.sim.pass_time(20 * DAY)
    expire()
    assert column(ctx, "task_spend", "month") == {"2025-02"}


@on_both_databases
def test_a_tenant_that_events_have_filled_can_free_them(ctx, operator, tenant, flow, post):
    accounts.set_tier(ctx, operator, "acme", "small")
    run = post(body=bytes(600 * KiB))
    for again in (
        lambda: post(body=bytes(600 * KiB)),
        lambda: pipeline_runs.retry(*flow.owner, run),
    ):
        with pytest.raises(OverLimit, match="--logs"):
            again()
    flow.sim.pass_time(1)
    assert prune.prune(*flow.owner, None, timedelta())["freed_bytes"] == 0
    assert prune.prune(*flow.owner, "other", timedelta(), logs=True)["freed_bytes"] == 0
    prune.prune(*flow.owner, None, timedelta(), logs=True)
    assert storage_meter.allowance(*flow.owner)["storage_bytes"] == 0
    with pytest.raises(Conflict, match="was pruned"):
        pipeline_runs.retry(*flow.owner, run)
    post(body=bytes(600 * KiB))


def test_a_retry_does_not_copy_its_event_into_the_reserve(flow, post, monkeypatch):
    run = post()
    monkeypatch.setattr(disk, "room", lambda _: 0)
    with pytest.raises(disk.DiskFull):
        pipeline_runs.retry(*flow.owner, run)


def test_the_growth_report_counts_events(ctx, flow, post):
    post(body=bytes(1016 * KiB))
    assert growth.report(ctx, bucket_in_home=False).startswith("about 1.0 MiB a day")


@on_both_databases
def test_a_join_still_starts_after_a_parent_that_ended_long_ago(ctx, flow, expire):
    flow.fan_in()
    flow.start("merge", pipeline=True)
    flow.finish("a")
    flow.finish("b")
    flow.sim.pass_time(31 * DAY)
    expire()
    flow.drain()
    assert flow.states("report") == ["succeeded"]
    flow.sim.pass_time(31 * DAY)
    expire()
    assert rows(ctx, "runs") == 0


@on_both_databases
def test_a_backfill_keeps_its_runs_and_so_its_count_of_failures(ctx, flow, expire):
    flow.apply(day=NIGHTLY)
    wanted = backfilling.Wanted("day", date(2024, 3, 1), date(2024, 3, 2))
    backfill = backfilling.start(*flow.owner, wanted)["id"]
    flow.admit()
    flow.finish("day", FAILED)
    flow.sim.pass_time(31 * DAY)
    expire()
    flow.drain()
    expire()
    view = backfilling.get(*flow.owner, backfill)
    assert (view["status"], view["succeeded"], view["failed"]) == ("finished", 1, 1)
    flow.sim.pass_time(31 * DAY)
    expire()
    assert (rows(ctx, "runs"), rows(ctx, "backfills")) == (0, 0)


@on_both_databases
def test_a_result_that_is_not_sent_yet_keeps_its_run_and_its_files(ctx, tenant, flow, expire):
    driver = WorkspaceDriver(ctx, tenant)
    job = driver.start(deliver={"files": ["report.md"]})
    job.guest.write("report.md", b"figures")
    run = job.end().id
    ctx.now.time += timedelta(days=61)
    prune.prune(*flow.owner, None, timedelta(), logs=True)
    expire()
    assert driver.files(run=run) == {"report.md": b"figures"}

    with ctx.db.write(tenant.id) as tx:
        notifications.remove_channel(tx, tenant.id, "phone")
    expire()
    assert rows(ctx, "runs") == 0


def test_they_are_restored_from_a_backup_and_removed_with_their_tenant(
    ctx, operator, tenant, flow, post, postgres, tmp_path
):
    run = post("one", b"the event")
    backup.back_up(ctx, tmp_path / "copy")
    moved = {"database_url": postgres.new_database(), "s3_bucket": f"{ctx.settings.s3_bucket}-2"}
    with open_context(type(ctx.settings)(**dict(ctx.settings) | moved)) as new:
        backup.restore(new, tmp_path / "copy")
        assert tables_with_rows(new) == tables_with_rows(ctx)
        assert transcripts.read(new, operator, "acme", run, 0)["entries"][0]["text"] == "hello"
        with new.db.read() as tx:
            assert events.load(new, tx, flow.sim[run]) == b"the event"

        suspension.remove(new, operator, "acme")
        assert not any(tenant.id in found.name for found in new.bucket.list(""))
        theirs = {"run_events", "model_calls", "task_spend", "transcript_segments", "webhooks"}
        assert theirs <= tables_with_rows(ctx) - tables_with_rows(new)
