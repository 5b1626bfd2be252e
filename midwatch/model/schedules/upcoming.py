"""A task's schedule, as users see it."""

from typing_extensions import TypedDict


class Upcoming(TypedDict):
    """All but `paused` are null for a task with no schedule, and the next run for a paused one."""

    schedule: str | None
    timezone: str | None
    in_words: str | None
    next_run: str | None
    next_run_local: str | None
    paused: bool
