"""`client.schedules`: pausing schedules, and the overnight report."""

from datetime import datetime
from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.reports.overnight import Overnight
from midwatch.model.schedules.upcoming import Upcoming
from midwatch.model.units import format_time


class Schedules(Namespace):
    def pause(self, task: str) -> Upcoming:
        """Times that pass while a schedule is paused are not due, and leave no record."""
        return cast(Upcoming, self._call("POST", "tasks", task, "schedule", "pause"))

    def resume(self, task: str) -> Upcoming:
        return cast(Upcoming, self._call("POST", "tasks", task, "schedule", "resume"))

    def overnight(self, since: datetime | None = None) -> Overnight:
        """What ran, failed, changed, was blocked and cost; by default since 18:00 UTC yesterday."""
        params = {"since": since and format_time(since)}
        return cast(Overnight, self._call("GET", "overnight", params=params))
