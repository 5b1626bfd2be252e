"""Logical times: the time that a run stands for, whenever it really runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from itertools import count, islice, takewhile
from zoneinfo import ZoneInfo

from midwatch.model.errors import Invalid
from midwatch.model.pipelines.graph import BadLink, Graph
from midwatch.model.schedules.cron import Schedule
from midwatch.model.task import TaskSpec

MAX_BACKFILL_TIMES = 10_000

_YEARS = range(1970, 9000)
# After this many due times with none in common, schedules are taken to have none in common.
_MAX_MISSES = 5000
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Calendar:
    """When a task is due: by its own schedule, or whenever all its scheduled roots are."""

    schedules: tuple[Schedule, ...]
    zone: ZoneInfo

    @classmethod
    def of(cls, graph: Graph, task: str, spec_of: Callable[[str], TaskSpec]) -> "Calendar":
        roots = [spec_of(root) for root in graph.roots(task)]
        scheduled = [spec for spec in roots if spec.schedule]
        zones = (spec.timezone for spec in (*scheduled, spec_of(task), *roots))
        schedules = dict.fromkeys(filter(None, map(Schedule.of, scheduled)))
        return cls(tuple(schedules), ZoneInfo(next(filter(None, zones), "UTC")))

    def date_of(self, moment: datetime) -> str:
        return moment.astimezone(self.zone).date().isoformat()

    def read(self, text: str) -> datetime:
        """A bare date means that day's first due time, or else its midnight."""
        try:
            moment = datetime.fromisoformat(text := text.strip())
        except ValueError:
            moment = None
        if moment is None or moment.year not in _YEARS:
            raise Invalid(
                f"{text[:40]!r} is not a date or a time; write it like 2027-01-31 or "
                "2027-01-31T03:00."
            )
        if len(text) <= len("2027-01-31"):
            return next(self._times_on(moment.date(), moment.date()), self._start_of(moment.date()))
        return moment.replace(tzinfo=moment.tzinfo or self.zone).astimezone(UTC)

    def past_times(self, first: date, last: date, now: datetime) -> list[datetime]:
        """The due times of those days up to now. With no schedule, each midnight is one."""
        if first.year not in _YEARS or last.year not in _YEARS:
            raise Invalid("A backfill's dates must be from 1970 to 8999; check the years.")
        if last < first:
            raise Invalid(f"The last day, {last}, is before the first, {first}; swap them.")
        past = takewhile(lambda due: due <= now, self._times_on(first, last))
        times = list(islice(past, MAX_BACKFILL_TIMES + 1))
        if len(times) > MAX_BACKFILL_TIMES:
            raise Invalid(f"Those days have over {MAX_BACKFILL_TIMES:,} due times; give fewer.")
        return times

    def times_from(self, moment: datetime) -> Iterator[datetime]:
        """The times at which all the schedules are due."""
        misses = 0
        while misses < _MAX_MISSES and moment.year in _YEARS:
            due = {next(schedule.times_from(moment)) for schedule in self.schedules}
            moment, misses = max(due), misses + 1
            if len(due) == 1:
                yield moment
                moment, misses = moment + timedelta(minutes=1), 0

    def _times_on(self, first: date, last: date) -> Iterator[datetime]:
        midnights = (self._start_of(first + days * _DAY) for days in count())
        start = max(self._start_of(first), datetime(_YEARS.start, 1, 1, tzinfo=UTC))
        times = self.times_from(start) if self.schedules else midnights
        return takewhile(lambda due: due < self._start_of(last + _DAY), times)

    def _start_of(self, day: date) -> datetime:
        return datetime.combine(day, time(), self.zone).astimezone(UTC)


def check_joins(
    graph: Graph, changed: Iterable[str], spec_of: Callable[[str], TaskSpec], now: datetime
) -> None:
    """Refuse a join, at or after one of these tasks, whose roots are never due at once."""
    checked = set[Calendar]()
    for task in graph.in_order(graph.with_descendants(*changed)):
        if len(graph.parents(task)) < 2:
            continue
        if (calendar := Calendar.of(graph, task, spec_of)) in checked:
            continue
        checked.add(calendar)
        if len(calendar.schedules) > 1 and next(calendar.times_from(now), None) is None:
            roots = {Schedule.of(spec_of(root)): root for root in graph.roots(task)}
            listed = ", ".join(
                f'{roots[each]} at "{each.expression}" in {each.timezone}'
                for each in calendar.schedules
            )
            raise BadLink(
                task,
                f"{task} would never run, as its parents are never due at once ({listed}); "
                "give them one schedule, or let one run `after` the other.",
            )
