"""The overnight report, as the API returns it."""

from datetime import datetime, time, timedelta

from typing_extensions import TypedDict

from midwatch.model.incidents import IncidentInfo
from midwatch.model.notifications import ChannelInfo
from midwatch.model.runs.run import Record

EVENING = time(18)


class Tally(TypedDict):
    """Sums over runs."""

    runs: int
    statuses: dict[str, int]
    files_added: int
    files_changed: int
    files_deleted: int
    files_rejected: int
    conflicts: int
    requests_denied: int
    sandbox_seconds: str
    model_cost_usd: str


class TaskNight(Tally):
    task: str
    last_run: str
    last_status: str


class Overnight(TypedDict):
    tenant: str
    since: str
    until: str
    total: Tally
    tasks: list[TaskNight]
    # The newest runs that failed, were refused or missed, had something blocked or left a
    # conflict, and how many there are in all. Of a task's missed times only the latest is listed.
    trouble: list[Record]
    trouble_count: int
    held: list[Record]  # At a gate or paused, so waiting for a person.
    unapproved: list[str]  # Tasks with a revision that waits for review.
    paused_schedules: list[str]
    failing_channels: list[ChannelInfo]
    faults: list[str]  # What is wrong with Midwatch itself now.
    incidents: list[IncidentInfo]  # When in the period such a fault held up work. Oldest first.


def yesterday_evening(now: datetime) -> datetime:
    """18:00 yesterday, in the time zone of `now`."""
    return datetime.combine(now.date() - timedelta(days=1), EVENING, now.tzinfo)
