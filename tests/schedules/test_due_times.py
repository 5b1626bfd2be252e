"""Every due time ends in exactly one record. With no worker here, one that may run stays queued."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from midwatch.service.runs.catch_up import catch_up
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions


def missed(*minutes):
    return [(minute, "missed") for minute in minutes]


def test_after_an_outage_the_latest_time_runs_and_the_others_are_missed(nightly, ctx):
    nightly.apply("* * * * *")
    nightly.set_clock(minutes=250, seconds=30)
    with ThreadPoolExecutor() as workers:
        list(workers.map(catch_up, [ctx] * 3))
    assert nightly.fire(minutes=250) is None
    assert nightly.fire(minutes=3) is None
    assert nightly.records() == [*missed(*range(1, 250)), (250, "queued")]


def test_firings_that_piled_up_for_want_of_a_worker_come_to_the_same(nightly, ctx):
    nightly.apply("* * * * *")
    nightly.set_clock(minutes=5, seconds=30)
    for minute in (2, 5, 1, 4):
        nightly.fire(minutes=minute)
    catch_up(ctx)
    assert nightly.records() == [*missed(1, 2, 3, 4), (5, "queued")]


def test_a_time_older_than_catch_up_is_missed_but_one_that_is_punctual_never_is(nightly, ctx):
    nightly.apply("0 * * * *", catch_up="0s")
    nightly.set_clock(minutes=65)
    catch_up(ctx)
    nightly.set_clock(minutes=120, seconds=5)
    catch_up(ctx)
    assert nightly.records() == missed(60), "the schedule still has time to fire"
    nightly.set_clock(minutes=120, seconds=30)
    catch_up(ctx)
    assert nightly.records() == [*missed(60), (120, "queued")]


def test_times_owed_under_an_old_schedule_keep_their_records(nightly, ctx):
    nightly.apply("10,20,50 0 * * *")
    nightly.set_clock(minutes=25)
    nightly.apply("15,30 0 * * *", catch_up="1m")
    nightly.set_clock(minutes=55)
    assert nightly.fire(minutes=15) is None
    catch_up(ctx)
    assert nightly.records() == missed(10, 20, 30)


def test_a_task_that_is_removed_or_paused_is_not_caught_up(nightly, ctx):
    nightly.apply("*/10 * * * *")
    nightly.set_clock(minutes=15)
    schedule_state.set_paused(*nightly.caller, nightly.name, True)
    nightly.set_clock(minutes=45)
    catch_up(ctx)
    schedule_state.set_paused(*nightly.caller, nightly.name, False)
    nightly.set_clock(minutes=55)
    revisions.remove(*nightly.caller, nightly.name)
    nightly.set_clock(minutes=95)
    catch_up(ctx)
    assert nightly.records() == missed(10, 50)


def test_times_paused_in_temporal_are_not_due_and_the_first_after_a_resume_is(nightly, ctx):
    nightly.apply("*/10 * * * *")
    nightly.in_ui("pause")
    nightly.set_clock(minutes=35)
    catch_up(ctx)
    assert nightly.records() == []
    nightly.in_ui("unpause")
    nightly.set_clock(minutes=40, seconds=1)
    nightly.fire(minutes=40)
    assert nightly.records() == [(40, "queued")]


def test_a_trigger_runs_and_an_extra_firing_leaves_nothing(nightly, ctx):
    nth = 2 if nightly.start.day <= 7 else 1  # Another week of the month.
    nightly.apply(f"0 3 * * {nightly.start.isoweekday()}#{nth}")
    nightly.set_clock(hours=4)
    assert nightly.fire(hours=3) is None
    assert nightly.fire(hours=3, seconds=17)
    assert nightly.fire(hours=3, minutes=1)
    assert nightly.records() == [(None, "queued")] * 2


@pytest.mark.parametrize("schedule", ["* * * * *", "0 3 * * *"])
def test_a_trigger_in_the_second_in_which_the_schedule_was_set_runs(nightly, schedule):
    nightly.set_clock(minutes=7, milliseconds=400)
    nightly.apply(schedule)
    assert nightly.fire(minutes=6) is None
    assert nightly.fire(minutes=7)
    assert nightly.records() == [(None, "queued")]


def test_without_approval_each_due_time_is_a_refusal(nightly, ctx):
    nightly.apply("*/10 * * * *", approve=False)
    nightly.set_clock(minutes=10)
    nightly.fire(minutes=10)
    nightly.apply("*/10 * * * *")
    revisions.revoke(*nightly.caller, nightly.name)
    nightly.set_clock(minutes=20)
    nightly.fire(minutes=20)
    nightly.set_clock(minutes=21)
    catch_up(ctx)
    assert nightly.records() == [(10, "not_approved"), (20, "not_approved")]
