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
        path = self._connection.path("tasks", task, "schedule", "pause")
        return cast(Upcoming, self._connection.call("POST", path))

    def resume(self, task: str) -> Upcoming:
        path = self._connection.path("tasks", task, "schedule", "resume")
        return cast(Upcoming, self._connection.call("POST", path))

    def overnight(self, since: datetime | None = None) -> Overnight:
        """What ran, failed, changed, was blocked and cost; by default since 18:00 UTC yesterday."""
        path, params = self._connection.path("overnight"), {"since": since and format_time(since)}
        return cast(Overnight, self._connection.call("GET", path, params=params))
