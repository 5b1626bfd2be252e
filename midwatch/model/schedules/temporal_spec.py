"""The spec of a Temporal Schedule that fires at every time at which a cron expression is due.

Temporal's calendars differ from cron's. They need both day fields to match, have no last or nth
day, and drop or double times when the clocks change. So the Temporal Schedule also fires at a few
extra times, which admission ignores.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile

from cronsim import CronSim

from midwatch.model.schedules.cron import Schedule
from midwatch.model.schedules.dst import clock_changes, offset_at

# How far ahead the spec covers clock changes, and how often it is recomputed.
HORIZON = timedelta(days=400)
RENEWAL = timedelta(days=30)

_DAY = timedelta(days=1)
_HOUR = timedelta(hours=1)
_MINUTE = timedelta(minutes=1)
_EVERY_DAY = frozenset(range(1, 32))
_EVERY_WEEKDAY = frozenset(range(7))
_MONTH_ENDS = {CronSim.LAST: range(28, 32), CronSim.LAST_WEEKDAY: range(26, 32)}


@dataclass(frozen=True)
class Calendar:
    """Matches a time when all five fields do."""

    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]  # Sunday is 0.

    def matches(self, local: datetime) -> bool:
        return (
            local.minute in self.minutes
            and local.hour in self.hours
            and local.day in self.days
            and local.month in self.months
            and local.isoweekday() % 7 in self.weekdays
        )


@dataclass(frozen=True)
class TemporalSpec:
    timezone: str
    calendars: tuple[Calendar, ...]
    instants: tuple[datetime, ...]  # The due times near a clock change, listed one by one.


def temporal_spec_for(schedule: Schedule, now: datetime) -> TemporalSpec:
    calendars = _calendars(schedule)
    changes = list(clock_changes(schedule.zone, now - _DAY, now + HORIZON))
    whole_hours = not any(offset_at(schedule.zone, time) % _HOUR for time in [now, *changes])
    if whole_hours and schedule.expression.endswith(" * * * *"):
        # The same minutes of every hour in UTC, whose clock never changes.
        return TemporalSpec("UTC", calendars, ())
    instants = [time for change in changes for time in _due_near(schedule, change)]
    return TemporalSpec(schedule.timezone, calendars, tuple(instants))


def is_extra_firing(schedule: Schedule, fired_at: datetime) -> bool:
    """Whether the Temporal Schedule may fire untriggered at this time, although it is not due."""
    if any(
        calendar.matches(fired_at.astimezone(schedule.zone)) for calendar in _calendars(schedule)
    ):
        return True
    return any(clock_changes(schedule.zone, fired_at - 3 * _HOUR, fired_at + 3 * _HOUR))


def _due_near(schedule: Schedule, change: datetime) -> Iterable[datetime]:
    shift = abs(offset_at(schedule.zone, change) - offset_at(schedule.zone, change - _MINUTE))
    reach = max(shift, _HOUR)
    return takewhile(lambda time: time <= change + reach, schedule.times_from(change - reach))


def _calendars(schedule: Schedule) -> tuple[Calendar, ...]:
    cron = CronSim(schedule.expression, datetime.min.replace(tzinfo=UTC))
    minutes, hours, months = map(frozenset, (cron.minutes, cron.hours, cron.months))
    days = frozenset(day for named in cron.days for day in _MONTH_ENDS.get(named, [named]))
    weekdays = frozenset((day if isinstance(day, int) else day[0]) % 7 for day in cron.weekdays)
    if cron.day_and:
        return (Calendar(minutes, hours, days, months, weekdays),)
    return (
        Calendar(minutes, hours, days, months, _EVERY_WEEKDAY),
        Calendar(minutes, hours, _EVERY_DAY, months, weekdays),
    )
