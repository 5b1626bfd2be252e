"""When a schedule is due, by the rules of Debian's cron."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from midwatch.model.errors import Invalid
from midwatch.model.names import nearest
from midwatch.model.schedules.dst import clock_changes, offset_at

if TYPE_CHECKING:
    from midwatch.model.task import TaskSpec

# However short `catch_up` is, a run that is late by no more than this is on time.
ON_TIME_MARGIN = timedelta(minutes=1)

NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31",
    "month": "1-12 or jan-dec",
    "day-of-week": "0-7 or sun-sat",
}
_LONG_NAME = re.compile(
    r"\b(?:(?:SUN|MON|TUES|WEDNES|THURS|FRI|SATUR)DAY|JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY"
    r"|AUGUST|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER)\b"
)
_UP_TO_SUNDAY = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT)-SUN\b")
_MAX_LENGTH = 500
_INSTANT = timedelta(microseconds=1)
_SOME_DAY = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Schedule:
    expression: str  # Five fields, as `read_expression` gives them.
    timezone: str

    @classmethod
    def read(cls, expression: str, timezone: str) -> "Schedule":
        return cls(read_expression(expression), read_timezone(timezone))

    @classmethod
    def of(cls, spec: "TaskSpec") -> "Schedule | None":
        if spec.schedule is None or spec.timezone is None:
            return None
        return cls.read(spec.schedule, spec.timezone)

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def in_words(self) -> str:
        return CronSim(self.expression, _SOME_DAY).explain()

    def times_after(self, moment: datetime) -> Iterator[datetime]:
        """The due times later than `moment`, in UTC."""
        minute, hour, *_ = self.expression.split()
        follows_clock = minute.startswith("*") or hour.startswith("*")
        times = self._matching_times if follows_clock else self._fixed_times
        return times(moment.astimezone(UTC))

    def next_after(self, moment: datetime) -> datetime:
        return next(self.times_after(moment))

    def times_from(self, moment: datetime) -> Iterator[datetime]:
        return self.times_after(moment - _INSTANT)

    def is_due(self, moment: datetime) -> bool:
        return next(self.times_from(moment)) == moment

    def is_missed(self, due: datetime, now: datetime, catch_up: timedelta) -> bool:
        """Only the latest due time is run late, and only within `catch_up`."""
        late = now - due
        return late > ON_TIME_MARGIN and (late > catch_up or self.next_after(due) <= now)

    def local(self, moment: datetime) -> str:
        return f"{moment.astimezone(self.zone):%a %Y-%m-%d %H:%M %Z}"

    def _fixed_times(self, moment: datetime) -> Iterator[datetime]:
        """Each matching time fires once, even if a clock change skips or repeats it."""
        for local in CronSim(self.expression, moment.astimezone(self.zone)):
            # When started in the second pass of a repeated hour, cronsim goes back to the first.
            if (time := local.astimezone(UTC)) > moment:
                yield time

    def _matching_times(self, moment: datetime) -> Iterator[datetime]:
        """Every instant at which the wall clock shows a matching time.

        cronsim gets one offset at a time. Across a change at midnight or off the hour it loses or
        invents times, and in Pacific/Chatham it can loop for ever.
        """
        times = CronSim(self.expression, moment.astimezone(timezone(offset_at(self.zone, moment))))
        while local := next(times, None):
            if change := next(clock_changes(self.zone, moment, local.astimezone(UTC)), None):
                moment, clock = change, timezone(offset_at(self.zone, change))
                times = CronSim(self.expression, (change - _INSTANT).astimezone(clock))
            else:
                moment = local.astimezone(UTC)
                yield moment


def check_task(spec: "TaskSpec") -> None:
    # The job gets the name as TZ, which needs the exact spelling.
    if spec.timezone is not None and (zone := read_timezone(spec.timezone)) != spec.timezone:
        raise Invalid(f"{spec.timezone!r} is not how that time zone is spelt; write {zone}.")
    if spec.schedule is None:
        return
    read_expression(spec.schedule)
    if spec.timezone is None:
        raise Invalid("`schedule` needs a time zone; add a line like `timezone: Europe/Berlin`.")


def read_expression(text: str) -> str:
    """The five fields that `text` stands for, if they ever fire."""
    plain = text.strip().lower()
    shown = repr(text[:80])
    if plain.startswith("@") and plain not in NICKNAMES:
        raise Invalid(
            f"The schedule {shown} names no time of day; write five fields, or one of "
            f"{', '.join(NICKNAMES)}."
        )
    fields = NICKNAMES.get(plain, plain).upper().split()
    if len(fields) != len(_FIELDS) or len(plain) > _MAX_LENGTH:
        raise Invalid(
            f"The schedule {shown} is not five fields of cron; give minute, hour, day of month, "
            'month and day of week, like "0 3 * * *".'
        )
    expression = _LONG_NAME.sub(lambda name: name[0][:3], " ".join(fields))
    expression = _UP_TO_SUNDAY.sub(r"\1-7", expression)
    try:
        times = CronSim(expression, _SOME_DAY)
        times.explain()
    except CronSimError as error:
        field = str(error).removeprefix("Bad ")
        if field == "day-of-month" and _parses(f"0 0 {fields[2]} * *"):
            raise _never(shown) from None
        raise Invalid(
            f"The schedule {shown} has a bad {field}; use {_FIELDS[field]}, with ranges that "
            "count upward."
        ) from None
    except (AssertionError, TypeError, ValueError):  # cronsim raises these for a step after `5#2`.
        raise Invalid(f"The schedule {shown} has a step where none fits; remove it.") from None
    if next(times, None) is None:
        raise _never(shown)
    return expression


def read_timezone(name: str) -> str:
    """The zone's name as the time zone database spells it."""
    zones = _zones()
    plain = name.strip().lower().replace(" ", "_")
    if plain in zones:
        return zones[plain]
    city = next((zone for zone in sorted(zones) if zone.endswith(f"/{plain}")), None)
    guess = zones.get(city or nearest(plain, zones, cutoff=0.8) or "", "Europe/Berlin")
    raise Invalid(f"{name[:80]!r} is not a time zone; give a name like {guess} or UTC.")


@cache
def _zones() -> dict[str, str]:
    # `localtime` would mean another zone on each machine.
    return {name.lower(): name for name in available_timezones() - {"localtime", "Factory"}}


def _parses(expression: str) -> bool:
    try:
        CronSim(expression, _SOME_DAY)
    except CronSimError:
        return False
    return True


def _never(shown: str) -> Invalid:
    return Invalid(f"The schedule {shown} never fires, as no such day exists; correct the day.")
