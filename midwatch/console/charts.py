"""Chart positions, in percent, so that an SVG fits any width without a script."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple

from midwatch.console.formatting import duration, tone
from midwatch.model.reports.overnight import time_of
from midwatch.model.runs.run import Record
from midwatch.service.reports.details import StepTiming

_HOURS_PER_TICK = (1, 2, 3, 4, 6, 12, 24)
_MAX_TICKS = 9
_SLOTS = 150  # Columns of a timeline. Runs that share one are drawn as the most urgent of them.
_URGENCY = ("idle", "good", "missed", "live", "held", "bad")
_MIDWATCH = timedelta(hours=4)  # At sea, the watch from midnight to four.
_ROUND_SECONDS = (60, 120, 240, 600, 1200, 1800, 3600)


class Interval(NamedTuple):
    start: float
    end: float


class Tick(NamedTuple):
    at: float
    label: str


class Mark(NamedTuple):
    interval: Interval
    run: Record
    blocked: bool


@dataclass(frozen=True)
class Axis:
    start: datetime
    end: datetime

    def at(self, moment: datetime) -> float:
        # Use timestamps: subtracting two datetimes of one zone ignores daylight saving changes.
        first, last = self.start.timestamp(), self.end.timestamp()
        return share(moment.timestamp() - first, last - first)

    def between(self, start: datetime, end: datetime | None) -> Interval:
        return Interval(self.at(start), self.at(end or self.end))

    def ticks(self) -> list[Tick]:
        """Ticks at whole hours in the axis's time zone."""
        hours = (self.end - self.start) / timedelta(hours=1)
        step = next((n for n in _HOURS_PER_TICK if hours / n <= _MAX_TICKS), 24)
        moments = (day.replace(hour=h) for day in self._midnights() for h in range(0, 24, step))
        return [
            Tick(self.at(moment), f"{moment:%H:%M}" if step < 12 or moment.hour else f"{moment:%a}")
            for moment in moments
            if self.start <= moment and self.at(moment) < 94
        ]

    def midwatches(self) -> list[Interval]:
        intervals = (self.between(day, day + _MIDWATCH) for day in self._midnights())
        return [interval for interval in intervals if interval.end > interval.start]

    def _midnights(self) -> Iterator[datetime]:
        first = datetime.combine(self.start.date(), time(), self.start.tzinfo)
        return (first + timedelta(days=n) for n in range((self.end - first).days + 1))


def share(part: float, whole: float) -> float:
    return round(min(100, max(0, 100 * part / whole)), 2) if whole > 0 else 0


def marks(axis: Axis, runs: Iterable[Record]) -> list[Mark]:
    """The most urgent come last, and so are drawn on top."""
    slots: dict[int, Mark] = {}
    for run in sorted(runs, key=_urgency):
        start = datetime.fromisoformat(run["started_at"] or time_of(run))
        if start > axis.end:
            continue
        end = datetime.fromisoformat(run["finished_at"]) if run["finished_at"] else None
        interval = axis.between(start, end if run["started_at"] else start)
        slot = round(interval.start * _SLOTS / 100)
        before = slots.pop(slot, None)
        slots[slot] = Mark(
            interval, run, run["egress"]["denied"] > 0 or bool(before and before.blocked)
        )
    # A skipped time is drawn over the bar of the long run that caused it.
    return sorted(slots.values(), key=lambda mark: tone(mark.run) in ("missed", "bad"))


def step_chart(steps: Sequence[StepTiming], now: datetime) -> tuple[list[Interval], list[Tick]]:
    if not steps:
        return [], []
    start = steps[0].start.astimezone(UTC)
    length = (max(step.end or now for step in steps) - start).total_seconds()
    top = ceiling(length, seconds=True)
    axis = Axis(start, start + timedelta(seconds=top))
    ticks = [Tick(100 * part, duration(top * part)) for part in (0, 0.5, 1)]
    return [axis.between(step.start, step.end or now) for step in steps], ticks


def ceiling(largest: float, *, seconds: bool = False) -> float:
    """A round maximum for an axis, whose half is a round number too."""
    if seconds and largest > 40:
        return next((n for n in _ROUND_SECONDS if n >= largest), math.ceil(largest / 7200) * 7200)
    if largest <= 0:
        return 2
    power: float = 10 ** math.floor(math.log10(largest))
    rounds = (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10, 12)
    return next(power * n for n in rounds if power * n >= largest)


def _urgency(run: Record) -> int:
    return _URGENCY.index(tone(run))
