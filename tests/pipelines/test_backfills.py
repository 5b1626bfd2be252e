from datetime import UTC, date, datetime, timedelta

import pytest

from midwatch.model.errors import Conflict, Invalid, OverLimit
from midwatch.model.runs.run import Status
from midwatch.service.pipelines import backfilling
from midwatch.service.pipelines.backfilling import Wanted
from midwatch.service.runs import backfill_progress
from midwatch.service.tasks import revisions
from midwatch.service.tenants import accounts
from midwatch.service.tenants.api_keys import INSTALLATION
from tests.pipelines.conftest import NIGHTLY, Flow
from tests.pipelines.test_joins import next_night
from tests.support.postgres import on_both_databases


def march(task, last, **more):
    return Wanted(task, date(2024, 3, 1), date(2024, 3, last), **more)


def start(flow, wanted):
    started = backfilling.start(*flow.owner, wanted)
    flow.admit()
    return started["id"]


def days(flow, task):
    return [run.logical_time.day for run in flow.runs(task=task, status=Status.SUCCEEDED)]


@on_both_databases
def test_a_repeat_runs_only_what_is_missing_and_each_sends_one_summary(flow):
    flow.fan_in(**NIGHTLY)
    plan = backfilling.plan(*flow.owner, march("report", 4))
    assert (plan["count"], plan["runs"], plan["runs_left"]) == (4, 20, None)
    first = start(flow, march("report", 4))
    assert start(flow, march("report", 4)) == first
    with pytest.raises(Conflict, match="--cancel"):
        start(flow, march("report", 5))
    flow.drain(fails=lambda run: (run.task, run.logical_time.day) == ("b", 2))
    assert days(flow, "report") == [1, 3, 4]
    ended = backfilling.get(*flow.owner, first)
    assert (ended["status"], ended["succeeded"], ended["failed"]) == ("finished", 3, 1)

    plan = backfilling.plan(*flow.owner, march("report", 4))
    assert (plan["due"], plan["times"], plan["runs"]) == (4, ["2024-03-02T03:00:00.000000Z"], 3)
    start(flow, march("report", 4))
    flow.drain()
    assert (days(flow, "a"), days(flow, "report")) == ([1, 2, 3, 4], [1, 3, 4, 2])
    start(flow, march("report", 4))
    (kind, failed), (_, mended) = flow.notified()
    assert kind == "backfill"
    assert failed.startswith("3 of 4 due times from 2024-03-01 to 2024-03-04 succeeded, 1 did not.")
    assert mended == "1 of 1 due times from 2024-03-01 to 2024-03-04 succeeded."

    start(flow, march("report", 1, rerun=True))
    flow.drain()
    assert (days(flow, "a")[4:], days(flow, "report")[4:]) == ([1], [1])


def test_a_year_of_daily_runs_goes_oldest_first_with_a_short_queue(flow):
    flow.apply(a={"schedule": "30 2 * * *", "timezone": "Europe/Berlin"})
    start(flow, Wanted("a", date(2023, 1, 1), date(2023, 12, 31), parallel=3))
    assert len(flow.runs()) == 3
    flow.drain()
    dates = [run.logical_date for run in flow.runs(status=Status.SUCCEEDED)]
    assert sorted(dates) == [str(date(2023, 1, 1) + timedelta(days=n)) for n in range(365)]
    assert dates[3:] == sorted(dates[3:])
    assert len(flow.notified()) == 1


def test_tonights_run_takes_the_next_slot_and_is_not_skipped(flow):
    flow.apply(a=NIGHTLY, b={"after": "a"})
    flow.sim.slots = 1
    flow.sim.pass_time(0)
    start(flow, march("a", 6, parallel=4))
    tonight = flow.fire("a", next_night(flow))
    flow.finish("a")
    assert flow.sim.running() == [tonight]
    flow.finish("a")  # Its follower has not asked yet, so the slot goes to the backfill.
    flow.finish(flow.sim[flow.sim.running()[0]].task)
    [follower] = flow.sim.running()
    assert (flow.sim[follower].task, flow.sim[follower].pipeline) == ("b", tonight)
    flow.drain()
    assert flow.states("a") == flow.states("b") == ["succeeded"] * 7


def test_cancelling_ends_it_as_a_whole(flow):
    flow.apply(a=NIGHTLY, b={"after": "a"})
    backfill = start(flow, march("a", 9, parallel=3))
    flow.finish("a")
    flow.finish("a")
    backfilling.cancel(*flow.owner, backfill)
    flow.drain()
    assert sorted(flow.states("a")) == ["cancelled", "succeeded", "succeeded"]
    assert sorted(flow.states("b")) == ["cancelled", "cancelled", "upstream"]
    assert backfilling.get(*flow.owner, backfill)["status"] == "cancelled"
    assert flow.notified() == []


def test_it_keeps_to_the_tier(flow):
    free = Flow(flow.sim, accounts.create(flow.ctx, INSTALLATION, "small", "free"))
    free.apply(a=NIGHTLY, b={"after": "a"}, c={"after": "a"}, d={"after": "a"})
    with pytest.raises(OverLimit, match="up to 104 runs, and the free tier has 100 left"):
        start(free, march("a", 26))
    assert free.runs() == []
    start(free, march("a", 25, parallel=10))
    assert free.states("a") == ["running"]


def test_it_stops_when_its_task_loses_its_approval(flow):
    flow.apply(a=NIGHTLY)
    backfill = start(flow, march("a", 9))
    flow.finish("a")
    revisions.revoke(*flow.owner, "a")
    flow.drain()
    assert flow.states("a") == ["succeeded", "revoked"]
    assert backfilling.get(*flow.owner, backfill)["status"] == "stopped"
    [(_, text)] = flow.notified()
    assert "1 did not, 7 did not start" in text
    assert "revoked the task" in text


def test_only_past_times_count_and_a_task_with_no_schedule_has_one_each_day(flow):
    flow.apply(a={"timezone": "Asia/Tokyo"}, often={**NIGHTLY, "schedule": "* * * * *"})
    today = flow.ctx.now().date()
    wanted = Wanted("a", today - timedelta(days=3), today + timedelta(days=30))
    times = backfilling.plan(*flow.owner, wanted)["times"]
    assert len(times) in (4, 5)
    assert {time[10:16] for time in times} == {"T15:00"}
    with pytest.raises(Invalid, match="over 10,000 due times"):
        backfilling.plan(*flow.owner, march("often", 8))
    with pytest.raises(Invalid, match="swap them"):
        backfilling.plan(*flow.owner, Wanted("a", date(2024, 3, 2), date(2024, 3, 1)))


def test_temporals_backfill_runs_each_due_time_with_no_success_in_turn(flow):
    flow.apply(a=NIGHTLY)
    flow.start("a", for_time="2024-03-02")
    flow.drain()
    times = [
        datetime(2024, 3, day, hour, tzinfo=UTC) for day, hour in ((1, 3), (2, 3), (3, 3), (3, 4))
    ]
    started = [flow.fire("a", time, flow.ctx.now()) for time in times]
    assert [bool(run) for run in started] == [True, False, True, False]
    assert flow.fire("a", times[0], flow.ctx.now()) is None
    assert len(flow.sim.running()) == 1
    flow.drain()
    backfill_progress.advance_all(flow.ctx)
    assert flow.notified() == []
    flow.sim.pass_time(31)
    backfill_progress.advance_all(flow.ctx)
    assert flow.notified() == [
        ("backfill", "2 of 2 due times from 2024-03-01 to 2024-03-03 succeeded.")
    ]


def test_a_firing_that_temporal_only_delayed_is_no_backfill(flow):
    flow.apply(a=NIGHTLY)
    due = next_night(flow)
    flow.sim.pass_time(3600)
    assert flow.sim[flow.fire("a", due, flow.ctx.now())].trigger == "schedule"


def test_the_backfill_of_a_new_join_uses_the_successes_that_its_parents_had_apart(flow):
    flow.apply(a=NIGHTLY, b=NIGHTLY)
    for task in "ab":
        start(flow, march(task, 2))
    flow.drain()
    flow.apply(merge={"after": ["a", "b"]})
    assert backfilling.plan(*flow.owner, march("merge", 2))["runs"] == 2
    start(flow, march("merge", 2))
    flow.drain()
    assert days(flow, "a") == days(flow, "b") == days(flow, "merge") == [1, 2]


@pytest.mark.parametrize("other_fails", [True, False])
@pytest.mark.parametrize("day", [1, 2])
def test_a_due_time_that_another_run_is_working_on_waits_for_its_outcome(flow, day, other_fails):
    flow.fan_in(**NIGHTLY)
    other = flow.start("a", for_time=f"2024-03-0{day}")
    backfill = start(flow, march("report", 2))
    while going := [run for run in flow.sim.running() if run != other]:
        flow.sim.finish(going[0])
        flow.admit()
    state = backfilling.get(*flow.owner, backfill)
    assert (state["status"], state["succeeded"], state["total"]) == ("running", day - 1, 2)

    flow.drain(fails=lambda run: other_fails and run.id == other)
    backfill_progress.advance_all(flow.ctx)
    flow.drain()
    assert days(flow, "report") == sorted(days(flow, "a")) == [1, 2]
    assert flow.notified()[-1][1] == "2 of 2 due times from 2024-03-01 to 2024-03-02 succeeded."


def test_the_summary_names_a_follower_that_failed_as_a_repeat_would_not_run_it(flow):
    flow.apply(a=NIGHTLY, b={"after": "a"})
    start(flow, march("a", 2))
    flow.drain(fails=lambda run: (run.task, run.logical_time.day) == ("b", 2))
    assert flow.notified()[0][1] == (
        "1 of 2 due times from 2024-03-01 to 2024-03-02 succeeded, 1 did not. "
        "A backfill of b runs only what is missing."
    )


def test_a_repeat_leaves_out_a_due_time_at_which_a_parent_had_nothing_to_do(flow):
    flow.apply(a={**NIGHTLY, "skip_on_exit": 1}, b={"after": "a"})
    start(flow, march("b", 2))
    flow.drain(fails=lambda run: run.logical_time.day == 1)
    assert flow.states("a") == ["nothing_to_do", "succeeded"]
    assert backfilling.plan(*flow.owner, march("b", 2))["count"] == 0
