"""Temporal's Schedules stay in step with the tasks, whatever is interrupted."""

from contextlib import closing
from dataclasses import replace
from string import ascii_lowercase
from types import SimpleNamespace

import pytest
from temporalio.client import ScheduleRange, ScheduleSpec, ScheduleUpdate
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.errors import Conflict
from midwatch.model.task import TaskSpec
from midwatch.model.units import MiB
from midwatch.records import schedules as rows
from midwatch.sandbox.types import SandboxSpec
from midwatch.service.runs.catch_up import catch_up, reconcile_schedules
from midwatch.service.schedules import schedule_state, temporal_schedules
from midwatch.service.tasks import revisions
from midwatch.service.temporal_client import Temporal
from midwatch.service.tenants import accounts, suspension
from midwatch.worker import periodic
from tests.support import eventually


def hours(bench):
    [calendar] = bench.alarm().spec.calendars
    return [span.start for span in calendar.hour]


def shown(bench):
    return revisions.get(*bench.caller, bench.name)


def test_the_alarm_follows_the_approved_revision_and_goes_with_the_task(bench):
    view = bench.apply("0 3 * * *")
    assert (view["in_words"], view["next_run"][11:16]) == ("At 03:00 every day", "03:00")
    assert bench.alarm().action.workflow == "RunTask"
    assert bench.alarm().spec.calendars[0].minute[0] == ScheduleRange(0, 0, 1)
    assert hours(bench) == [3]

    pending = bench.apply("0 4 * * *", approve=False)
    assert (hours(bench), pending["schedule"]) == ([3], "0 3 * * *")
    revisions.approve(*bench.caller, bench.name, pending["digest"])
    assert hours(bench) == [4]

    assert bench.apply(None)["next_run"] is None
    assert bench.alarm() is None
    with pytest.raises(Conflict, match="no schedule"):
        schedule_state.set_paused(*bench.caller, bench.name, True)

    bench.apply("0 5 * * *")
    assert hours(bench) == [5]
    revisions.remove(*bench.caller, bench.name)
    assert bench.alarm() is None


def test_the_sweep_sets_an_alarm_that_apply_could_not(bench, ctx):
    reachable = ctx.temporal
    nowhere = ctx.settings.model_copy(update={"temporal_address": "127.0.0.1:0"})
    with closing(Temporal(nowhere, ctx.keyring)) as ctx.temporal:
        bench.apply("0 3 * * *")
    ctx.temporal = reachable
    assert bench.alarm() is None
    catch_up(ctx)
    assert hours(bench) == [3]


def test_a_sweep_during_an_apply_does_not_repeat_its_work(bench, ctx, monkeypatch):
    sent, set_alarms = [], schedule_state.push_to_temporal

    def set_then_sweep(*arguments):
        set_alarms(*arguments)
        catch_up(ctx)

    async def put(client, tenant, task, *_, **__):
        sent.extend([task] * (tenant == bench.tenant.name))
        return False

    monkeypatch.setattr(temporal_schedules, "put", put)
    monkeypatch.setattr(schedule_state, "set_alarms", set_then_sweep)
    draft = revisions.TaskDraft(TaskSpec(command="true", schedule="0 3 * * *", timezone="UTC"))
    revisions.apply(*bench.caller, dict.fromkeys(ascii_lowercase, draft))
    assert sorted(sent) == list(ascii_lowercase)


def test_an_alarm_that_temporal_refuses_keeps_no_other_from_being_set(bench, ctx, monkeypatch):
    put = temporal_schedules.put

    async def refuse_one(client, tenant, task, *rest, **named):
        if task == "refused":
            raise RPCError("no", RPCStatusCode.INVALID_ARGUMENT, b"")
        return await put(client, tenant, task, *rest, **named)

    monkeypatch.setattr(temporal_schedules, "put", refuse_one)
    draft = revisions.TaskDraft(TaskSpec(command="true", schedule="0 3 * * *", timezone="UTC"))
    revisions.apply(*bench.caller, dict.fromkeys(["refused", bench.name], draft))
    assert hours(bench) == [3]
    with ctx.db.read() as tx:
        assert rows.state(tx, bench.tenant.id, bench.name).set_at
        assert rows.state(tx, bench.tenant.id, "refused").set_at is None


def test_a_stale_update_that_arrives_last_is_put_right(bench, ctx):
    bench.apply("0 3 * * *")
    with ctx.db.read() as tx:
        stale = replace(rows.state(tx, bench.tenant.id, bench.name), set_at=None)
    bench.apply("0 4 * * *")
    schedule_state.push_to_temporal(ctx, bench.tenant.id, [stale])
    assert hours(bench) == [3]
    catch_up(ctx)
    assert hours(bench) == [4]


def test_a_pause_on_either_side_shows_on_the_other_and_outlasts_a_change(bench, ctx):
    bench.apply("0 3 * * *")
    assert schedule_state.set_paused(*bench.caller, bench.name, True)["next_run"] is None
    assert bench.alarm().state.paused

    bench.in_ui("unpause")
    eventually(lambda: reconcile_schedules(ctx) or not shown(bench)["paused"])

    bench.in_ui("pause")
    assert bench.apply("0 4 * * *")["paused"]
    assert bench.alarm().state.paused

    schedule_state.set_paused(*bench.caller, bench.name, False)
    assert not bench.alarm().state.paused


def test_an_alarm_deleted_by_hand_comes_back_and_that_of_a_removed_tenant_goes(bench, ctx):
    bench.apply("0 3 * * *")
    bench.in_ui("delete")
    eventually(lambda: reconcile_schedules(ctx) or catch_up(ctx) or bench.alarm())

    accounts.bootstrap(ctx)
    suspension.remove(*bench.caller)
    eventually(lambda: reconcile_schedules(ctx) or bench.alarm() is None)


def test_an_alarm_edited_by_hand_is_restored_once_it_fails_to_ring(bench, ctx):
    bench.apply("0 3 * * *")
    edited = ScheduleUpdate(replace(bench.alarm(), spec=ScheduleSpec(cron_expressions=["@yearly"])))
    ctx.temporal.call(lambda c: c.get_schedule_handle(bench.alarm_id).update(lambda _: edited))
    assert hours(bench) == [0]
    bench.set_clock(hours=3, seconds=25)
    catch_up(ctx)
    catch_up(ctx)
    assert (hours(bench), bench.records()) == ([3], [(180, "queued")])


def test_an_alarm_is_set_anew_before_its_clock_changes_run_out(bench, ctx):
    spec = TaskSpec(command="true", schedule="30 2 * * *", timezone="Europe/Berlin")
    revisions.apply(*bench.caller, {bench.name: revisions.TaskDraft(spec)})
    last = max(interval.every for interval in bench.alarm().spec.intervals)
    schedule_state.set_paused(*bench.caller, bench.name, True)
    bench.set_clock(days=300)
    reconcile_schedules(ctx)
    catch_up(ctx)
    assert max(interval.every for interval in bench.alarm().spec.intervals) > last


def test_only_approved_tasks_that_are_nearly_due_warm_the_pool(bench, ctx):
    minute = bench.at(minutes=1) - bench.start
    bench.apply("0 3 * * *", approve=False)
    bench.set_clock(hours=2, minutes=59, seconds=30)
    assert schedule_state.due_soon(ctx, minute) == []
    bench.apply("0 3 * * *")
    assert [tenant for tenant, _ in schedule_state.due_soon(ctx, minute)] == [bench.tenant.id]
    assert schedule_state.due_soon(ctx, minute / 6) == []

    expected = []
    periodic.warm(SimpleNamespace(ctx=ctx), SimpleNamespace(expect=expected.extend))
    assert expected == [SandboxSpec("default", 512 * MiB, 4)]
