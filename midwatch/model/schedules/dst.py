"""When a time zone's clocks change."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

_DAY = timedelta(days=1)
_MINUTE = timedelta(minutes=1)


def clock_changes(zone: ZoneInfo, start: datetime, end: datetime) -> Iterator[datetime]:
    """Each instant after `start`, and up to `end`, from which the zone has another offset."""
    start = start.astimezone(UTC).replace(second=0, microsecond=0)
    while start < end:
        before, start = start, min(start + _DAY, end)
        if offset_at(zone, before) == offset_at(zone, start):
            continue
        after = start
        while (minutes := (after - before) // _MINUTE) > 1:
            middle = before + minutes // 2 * _MINUTE
            if offset_at(zone, middle) == offset_at(zone, before):
                before = middle
            else:
                after = middle
        yield after


def offset_at(zone: ZoneInfo, moment: datetime) -> timedelta:
    return moment.astimezone(zone).utcoffset() or timedelta()
