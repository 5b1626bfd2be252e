from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midwatch.model import units
from midwatch.model.errors import Invalid

BEFORE_THE_CLOCKS_CHANGE = datetime(2027, 3, 27, 22, 0, tzinfo=ZoneInfo("Europe/Berlin"))


@given(st.integers(0, 10**9), st.integers(0, 10**15 - 1))
def test_what_is_written_reads_back_the_same(milliseconds, size):
    duration = timedelta(milliseconds=milliseconds)
    assert units.parse_duration(units.format_duration(duration)) == duration
    assert units.parse_size(units.format_size(size)) == size


def test_decimal_and_binary_sizes_differ():
    assert [units.parse_size(t) for t in ("2GB", "2 GiB", "1.5mib")] == [2 * 10**9, 2**31, 1572864]


@pytest.mark.parametrize("text", ["", "10", "-5m", "5 minutes", "1,5h", "5ms", "99999999d"])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(Invalid):
        units.parse_duration(text)


@pytest.mark.parametrize(
    ("text", "ahead", "utc"),
    [
        ("4:00", True, "2027-03-28 02:00"),
        ("23:30", True, "2027-03-27 22:30"),
        ("23:30", False, "2027-03-26 22:30"),
        ("12h", True, "2027-03-28 09:00"),
        ("90m", False, "2027-03-27 19:30"),
        ("2027-07-01 03:00", True, "2027-07-01 01:00"),
        ("2027-07-01T03:00Z", True, "2027-07-01 03:00"),
    ],
)
def test_a_moment_is_read_on_the_users_clock(text, ahead, utc):
    moment = units.parse_time(text, BEFORE_THE_CLOCKS_CHANGE, ahead=ahead)
    assert f"{moment.astimezone(UTC):%Y-%m-%d %H:%M}" == utc
