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


def hours(nightly):
    [calendar] = nightly.in_temporal().spec.calendars
    return [span.start for span in calendar.hour]


def shown(nightly):
    return revisions.get(*nightly.caller, nightly.name)


def test_the_schedule_follows_the_approved_revision_and_goes_with_the_task(nightly):
    view = nightly.apply("0 3 * * *")
    assert (view["in_words"], view["next_run"][11:16]) == ("At 03:00 every day", "03:00")
    assert nightly.in_temporal().action.workflow == "RunTask"
    assert nightly.in_temporal().spec.calendars[0].minute[0] == ScheduleRange(0, 0, 1)
    assert hours(nightly) == [3]

    pending = nightly.apply("0 4 * * *", approve=False)
    assert (hours(nightly), pending["schedule"]) == ([3], "0 3 * * *")
    revisions.approve(*nightly.caller, nightly.name, pending["digest"])
    assert hours(nightly) == [4]

    assert nightly.apply(None)["next_run"] is None
    assert nightly.in_temporal() is None
    with pytest.raises(Conflict, match="no schedule"):
        schedule_state.set_paused(*nightly.caller, nightly.name, True)

    nightly.apply("0 5 * * *")
    assert hours(nightly) == [5]
    revisions.remove(*nightly.caller, nightly.name)
    assert nightly.in_temporal() is None


def test_catch_up_sets_a_schedule_that_apply_could_not(nightly, ctx):
    reachable = ctx.temporal
    nowhere = ctx.settings.model_copy(update={"temporal_address": "127.0.0.1:0"})
    with closing(Temporal(nowhere, ctx.keyring)) as ctx.temporal:
        nightly.apply("0 3 * * *")
    ctx.temporal = reachable
    assert nightly.in_temporal() is None
    catch_up(ctx)
    assert hours(nightly) == [3]


def test_a_catch_up_during_an_apply_does_not_repeat_its_work(nightly, ctx, monkeypatch):
    sent, push_to_temporal = [], schedule_state.push_to_temporal

    def set_then_catch_up(*arguments):
        push_to_temporal(*arguments)
        catch_up(ctx)

    async def put(client, tenant, task, *_, **__):
        sent.extend([task] * (tenant == nightly.tenant.name))
        return False

    monkeypatch.setattr(temporal_schedules, "put", put)
    monkeypatch.setattr(schedule_state, "push_to_temporal", set_then_catch_up)
    draft = revisions.TaskDraft(TaskSpec(command="true", schedule="0 3 * * *", timezone="UTC"))
    revisions.apply(*nightly.caller, dict.fromkeys(ascii_lowercase, draft))
    assert sorted(sent) == list(ascii_lowercase)


def test_a_schedule_that_temporal_refuses_keeps_no_other_from_being_set(nightly, ctx, monkeypatch):
    put = temporal_schedules.put

    async def refuse_one(client, tenant, task, *rest, **named):
        if task == "refused":
            raise RPCError("no", RPCStatusCode.INVALID_ARGUMENT, b"")
        return await put(client, tenant, task, *rest, **named)

    monkeypatch.setattr(temporal_schedules, "put", refuse_one)
    draft = revisions.TaskDraft(TaskSpec(command="true", schedule="0 3 * * *", timezone="UTC"))
    revisions.apply(*nightly.caller, dict.fromkeys(["refused", nightly.name], draft))
    assert hours(nightly) == [3]
    with ctx.db.read() as tx:
        assert rows.state(tx, nightly.tenant.id, nightly.name).set_at
        assert rows.state(tx, nightly.tenant.id, "refused").set_at is None


def test_a_stale_update_that_arrives_last_is_put_right(nightly, ctx):
    nightly.apply("0 3 * * *")
    with ctx.db.read() as tx:
        stale = replace(rows.state(tx, nightly.tenant.id, nightly.name), set_at=None)
    nightly.apply("0 4 * * *")
    schedule_state.push_to_temporal(ctx, nightly.tenant.id, [stale])
    assert hours(nightly) == [3]
    catch_up(ctx)
    assert hours(nightly) == [4]


def test_a_pause_on_either_side_shows_on_the_other_and_outlasts_a_change(nightly, ctx):
    nightly.apply("0 3 * * *")
    assert schedule_state.set_paused(*nightly.caller, nightly.name, True)["next_run"] is None
    assert nightly.in_temporal().state.paused

    nightly.in_ui("unpause")
    eventually(lambda: reconcile_schedules(ctx) or not shown(nightly)["paused"])

    nightly.in_ui("pause")
    assert nightly.apply("0 4 * * *")["paused"]
    assert nightly.in_temporal().state.paused

    schedule_state.set_paused(*nightly.caller, nightly.name, False)
    assert not nightly.in_temporal().state.paused


def test_a_schedule_deleted_by_hand_comes_back_and_that_of_a_removed_tenant_goes(nightly, ctx):
    nightly.apply("0 3 * * *")
    nightly.in_ui("delete")
    eventually(lambda: reconcile_schedules(ctx) or catch_up(ctx) or nightly.in_temporal())

    accounts.bootstrap(ctx)
    suspension.remove(*nightly.caller)
    eventually(lambda: reconcile_schedules(ctx) or nightly.in_temporal() is None)


def test_a_schedule_edited_by_hand_is_restored_once_it_fails_to_fire(nightly, ctx):
    nightly.apply("0 3 * * *")
    edited = ScheduleUpdate(
        replace(nightly.in_temporal(), spec=ScheduleSpec(cron_expressions=["@yearly"]))
    )
    ctx.temporal.call(lambda c: c.get_schedule_handle(nightly.schedule_id).update(lambda _: edited))
    assert hours(nightly) == [0]
    nightly.set_clock(hours=3, seconds=25)
    catch_up(ctx)
    catch_up(ctx)
    assert (hours(nightly), nightly.records()) == ([3], [(180, "queued")])


def test_a_schedule_is_sent_again_before_its_clock_changes_run_out(nightly, ctx):
    spec = TaskSpec(command="true", schedule="30 2 * * *", timezone="Europe/Berlin")
    revisions.apply(*nightly.caller, {nightly.name: revisions.TaskDraft(spec)})
    last = max(interval.every for interval in nightly.in_temporal().spec.intervals)
    schedule_state.set_paused(*nightly.caller, nightly.name, True)
    nightly.set_clock(days=300)
    reconcile_schedules(ctx)
    catch_up(ctx)
    assert max(interval.every for interval in nightly.in_temporal().spec.intervals) > last


def test_only_approved_tasks_that_are_nearly_due_warm_the_pool(nightly, ctx):
    minute = nightly.at(minutes=1) - nightly.start
    nightly.apply("0 3 * * *", approve=False)
    nightly.set_clock(hours=2, minutes=59, seconds=30)
    assert schedule_state.due_soon(ctx, minute) == []
    nightly.apply("0 3 * * *")
    assert [tenant for tenant, _ in schedule_state.due_soon(ctx, minute)] == [nightly.tenant.id]
    assert schedule_state.due_soon(ctx, minute / 6) == []

    expected = []
    periodic.warm(SimpleNamespace(ctx=ctx), SimpleNamespace(expect=expected.extend))
    assert expected == [SandboxSpec("default", 512 * MiB, 4)]
