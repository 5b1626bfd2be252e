"""Regular backups: their names in Temporal, and when one counts as overdue."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from midwatch.model.schedules.cron import Schedule

WORKFLOW = "BackUp"
ACTIVITY = "back_up"
SCHEDULE_ID = "midwatch-backup"  # Ids that begin with `midwatch:` belong to tasks.
TRIES = 3

_GRACE = timedelta(minutes=15)


@dataclass(frozen=True)
class BackupPlan:
    """Which host makes the backups, and how the last one went."""

    host_id: str
    folder: str
    cron: str
    since: datetime  # When the schedule was set.
    sent: bool = False  # Whether Temporal has been given this host and schedule.
    taken_at: datetime | None = None  # The start of the last good backup into this folder.
    finished_at: datetime | None = None
    error: str | None = None  # Why the latest backup failed.

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.cron, "UTC")

    def needs_backup(self, now: datetime) -> bool:
        return self.taken_at is None or self.schedule.next_after(self.taken_at) <= now

    def problem(self, now: datetime) -> str | None:
        if self.error:
            return f"The backup to {self.folder} failed: {self.error}"
        # A due time that passes while a backup runs is skipped.
        due = self.schedule.next_after(max(self.since, self.finished_at or self.since))
        took = self.finished_at - self.taken_at if self.finished_at and self.taken_at else None
        if now <= due + _GRACE + 2 * (took or timedelta()):
            return None
        return (
            f"The backup that was due at {self.schedule.local(due)} has not finished; check that "
            f"host {self.host_id} is up, and see the schedule {SCHEDULE_ID} in Temporal's UI."
        )
