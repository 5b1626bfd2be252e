"""Every due time ends in exactly one record. With no worker here, one that may run stays queued."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from midwatch.service.runs.catch_up import catch_up
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions


def missed(*minutes):
    return [(minute, "missed") for minute in minutes]


def test_after_an_outage_the_latest_time_runs_and_the_others_are_missed(bench, ctx):
    bench.apply("* * * * *")
    bench.set_clock(minutes=250, seconds=30)
    with ThreadPoolExecutor() as workers:
        list(workers.map(catch_up, [ctx] * 3))
    assert bench.ring(minutes=250) is None
    assert bench.ring(minutes=3) is None
    assert bench.records() == [*missed(*range(1, 250)), (250, "queued")]


def test_rings_that_piled_up_for_want_of_a_worker_come_to_the_same(bench, ctx):
    bench.apply("* * * * *")
    bench.set_clock(minutes=5, seconds=30)
    for minute in (2, 5, 1, 4):
        bench.ring(minutes=minute)
    catch_up(ctx)
    assert bench.records() == [*missed(1, 2, 3, 4), (5, "queued")]


def test_a_time_older_than_catch_up_is_missed_but_one_that_is_punctual_never_is(bench, ctx):
    bench.apply("0 * * * *", catch_up="0s")
    bench.set_clock(minutes=65)
    catch_up(ctx)
    bench.set_clock(minutes=120, seconds=5)
    catch_up(ctx)
    assert bench.records() == missed(60), "the alarm still has time to ring"
    bench.set_clock(minutes=120, seconds=30)
    catch_up(ctx)
    assert bench.records() == [*missed(60), (120, "queued")]


def test_times_owed_under_an_old_schedule_keep_their_records(bench, ctx):
    bench.apply("10,20,50 0 * * *")
    bench.set_clock(minutes=25)
    bench.apply("15,30 0 * * *", catch_up="1m")
    bench.set_clock(minutes=55)
    assert bench.ring(minutes=15) is None
    catch_up(ctx)
    assert bench.records() == missed(10, 20, 30)


def test_a_task_that_is_removed_or_paused_is_not_caught_up(bench, ctx):
    bench.apply("*/10 * * * *")
    bench.set_clock(minutes=15)
    schedule_state.set_paused(*bench.caller, bench.name, True)
    bench.set_clock(minutes=45)
    catch_up(ctx)
    schedule_state.set_paused(*bench.caller, bench.name, False)
    bench.set_clock(minutes=55)
    revisions.remove(*bench.caller, bench.name)
    bench.set_clock(minutes=95)
    catch_up(ctx)
    assert bench.records() == missed(10, 50)


def test_times_paused_in_temporal_are_not_due_and_the_first_after_a_resume_is(bench, ctx):
    bench.apply("*/10 * * * *")
    bench.in_ui("pause")
    bench.set_clock(minutes=35)
    catch_up(ctx)
    assert bench.records() == []
    bench.in_ui("unpause")
    bench.set_clock(minutes=40, seconds=1)
    bench.ring(minutes=40)
    assert bench.records() == [(40, "queued")]


def test_a_trigger_runs_and_a_spare_ring_leaves_nothing(bench, ctx):
    nth = 2 if bench.start.day <= 7 else 1  # Another week of the month.
    bench.apply(f"0 3 * * {bench.start.isoweekday()}#{nth}")
    bench.set_clock(hours=4)
    assert bench.ring(hours=3) is None
    assert bench.ring(hours=3, seconds=17)
    assert bench.ring(hours=3, minutes=1)
    assert bench.records() == [(None, "queued")] * 2


@pytest.mark.parametrize("schedule", ["* * * * *", "0 3 * * *"])
def test_a_trigger_in_the_second_in_which_the_alarm_was_set_runs(bench, schedule):
    bench.set_clock(minutes=7, milliseconds=400)
    bench.apply(schedule)
    assert bench.ring(minutes=6) is None
    assert bench.ring(minutes=7)
    assert bench.records() == [(None, "queued")]


def test_without_approval_each_due_time_is_a_refusal(bench, ctx):
    bench.apply("*/10 * * * *", approve=False)
    bench.set_clock(minutes=10)
    bench.ring(minutes=10)
    bench.apply("*/10 * * * *")
    revisions.revoke(*bench.caller, bench.name)
    bench.set_clock(minutes=20)
    bench.ring(minutes=20)
    bench.set_clock(minutes=21)
    catch_up(ctx)
    assert bench.records() == [(10, "not_approved"), (20, "not_approved")]
