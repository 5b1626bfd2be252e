"""When a schedule is due, and which schedules are refused."""

import json
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from midwatch.cli.main import app
from midwatch.model.errors import Invalid
from midwatch.model.schedules.cron import Schedule, check_task
from midwatch.model.task import TaskSpec


def utc(text):
    return datetime.fromisoformat(f"2027-{text}Z")


@pytest.mark.parametrize(
    ("expression", "zone", "start", "times"),
    [
        # A time that the clock skips runs when the gap ends, and one that it repeats runs once.
        ("0 3 * * *", "Europe/Helsinki", "03-27 00:00", "03-27 01:00, 03-28 01:00, 03-29 00:00"),
        ("30 1 * * *", "America/New_York", "11-06 00:00", "11-06 05:30, 11-07 05:30, 11-08 06:30"),
        ("30 1 * * *", "America/New_York", "11-07 06:10", "11-08 06:30"),
        ("20 2 * * *", "Europe/Paris", "10-30 00:00", "10-30 00:20, 10-31 00:20, 11-01 01:20"),
        ("0,30 2 * * *", "Europe/Paris", "03-28 00:00", "03-28 01:00, 03-29 00:00"),
        # With a * in minute or hour, it follows the clock.
        ("0 * * * *", "Europe/Berlin", "10-30 22:30",
         "10-30 23:00, 10-31 00:00, 10-31 01:00, 10-31 02:00"),
        ("*/30 2 * * *", "Europe/Paris", "03-28 00:00", "03-29 00:00"),
        ("5 */6 * * *", "Australia/Lord_Howe", "04-03 13:10", "04-03 19:35"),
        ("*/30 3 * * *", "Pacific/Chatham", "04-03 12:00", "04-03 13:15, 04-03 13:45, 04-03 14:15"),
        # Either day field is enough, unless one starts with a *.
        ("0 6 10 * 3", "UTC", "01-01 00:00",
         "01-06 06:00, 01-10 06:00, 01-13 06:00, 01-20 06:00, 01-27 06:00"),
        ("0 6 */2 * 3", "UTC", "01-01 00:00", "01-13 06:00, 01-27 06:00"),
        ("0 0 * * 5-7", "UTC", "01-04 00:00", "01-08 00:00, 01-09 00:00, 01-10 00:00, 01-15 00:00"),
        ("0 0 * * 0,7", "UTC", "01-04 00:00", "01-10 00:00, 01-17 00:00"),
        ("0 0 * Feb sAt-Sun", "UTC", "01-04 00:00", "02-06 00:00, 02-07 00:00, 02-13 00:00"),
        ("0 0 * march Monday", "UTC", "01-04 00:00", "03-01 00:00"),
        (" @Daily ", "asia/tokyo", "01-04 00:00", "01-04 15:00, 01-05 15:00"),
        ("@weekly", "UTC", "01-04 00:00", "01-10 00:00"),
        ("0 0 L * *", "UTC", "02-01 00:00", "02-28 00:00, 03-31 00:00"),
    ],
)  # fmt: skip
def test_schedule_next_gives_the_times_of_debians_cron(expression, zone, start, times):
    expected = [f"2027-{time.replace(' ', 'T')}:00Z" for time in times.split(", ")]
    options = ["--timezone", zone, "--from", f"2027-{start}Z", "--count", str(len(expected))]
    result = CliRunner().invoke(app, ["schedule", "next", expression, *options, "--json"])
    assert json.loads(result.stdout) == expected


@pytest.mark.parametrize(
    ("expression", "zone", "cause"),
    [
        ("0 0 * * 8", "UTC", "bad day-of-week; use 0-7"),
        ("0 0 30 2 *", "UTC", "never fires"),
        ("0 0 */31 2 1#5", "UTC", "never fires"),
        ("0 0 32 * *", "UTC", "bad day-of-month"),
        ("0 22-2 * * *", "UTC", "ranges that count upward"),
        ("0 0 3 * * *", "UTC", "not five fields"),
        ("", "UTC", "not five fields"),
        ("@reboot", "UTC", "names no time"),
        ("@daily", None, "needs a time zone"),
        ("@daily", "Berlin", "like Europe/Berlin"),
        ("@daily", "america/new york", "write America/New_York"),
        ("@daily", "../../etc/passwd", "not a time zone"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_with_its_cause(expression, zone, cause):
    with pytest.raises(Invalid, match=cause):
        check_task(TaskSpec(command="true", schedule=expression, timezone=zone))


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("Europe/Berlin", "03-28 01:00"),
        ("Europe/Berlin", "10-31 01:00"),
        ("America/Havana", "03-14 05:00"),
        ("Australia/Lord_Howe", "10-02 15:30"),
        ("Pacific/Chatham", "04-03 14:00"),
    ],
)
def test_catch_up_and_admission_agree_on_what_is_due_around_a_clock_change(zone, change):
    quarters = [utc(change) + n * timedelta(minutes=15) for n in range(-12, 24)]
    for expression in ("*/15 0,3 14,28,3,4 * *", "30 * * * *", "0,30 0-3 * * *"):
        schedule = Schedule.read(expression, zone)
        walk = schedule.times_after(quarters[0] - timedelta(days=3))
        walked = [t for t in takewhile(lambda t: t <= quarters[-1], walk) if t >= quarters[0]]
        assert walked == list(filter(schedule.is_due, quarters))


WORDS = ["*", "0", "1", "5", "7", "29", "31", "L", "LW", "sun", "feb", "-", "/", ",", "#"]
FIELD = st.just("*") | st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map("".join)


@settings(max_examples=300)
@given(st.tuples(st.just("0"), st.sampled_from(["3", "*/5"]), FIELD, FIELD, FIELD).map(" ".join))
@example("0 3 * * 5L/1")
@example("0 3 L/5 * *")
def test_any_expression_is_refused_or_has_words_and_rising_times(expression):
    try:
        schedule = Schedule.read(expression, "Europe/Berlin")
    except Invalid:
        return
    first, second = islice(schedule.times_after(datetime(2027, 1, 1, tzinfo=UTC)), 2)
    assert schedule.in_words
    assert schedule.is_due(first)
    assert first < second
