"""The overnight report, as the API returns it."""

import re
from datetime import datetime, time, timedelta

from typing_extensions import TypedDict

from midwatch.model.incidents import IncidentInfo
from midwatch.model.notifications import ChannelInfo
from midwatch.model.runs.run import Record, Status, Trigger
from midwatch.model.units import pluralize

EVENING = time(18)
ONE_OFF_RUNS = "one-off runs"  # Shown in place of their generated task names.
SKIPS = ("missed", "overlap", "replaced")  # The reasons for which a due time's work was not done.

_FINE = 3  # The severity of a run whose status is not a problem.
_LONG_WAIT = timedelta(hours=1)
_NUMBERS = ("No", "One", "Two", "Three", "Four", "Five", "Six")
_IDS_AND_NUMBERS = re.compile(r"(?<=[Rr]un )\w{12}\b|\d+")
_COUNT = re.compile(r"^\d+ (\w+?)s?\b")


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


class NightProblem(TypedDict):
    """The runs of one task that went wrong for the same cause."""

    task: str
    count: int
    first_at: str
    run: Record  # The newest.
    notes: list[str]  # What is wrong with it, besides its status.


class Result(TypedDict):
    """A task's newest success that changed or delivered something, or else its newest success."""

    task: str
    run: Record
    paths: list[str]  # The first few that it changed.


class Overnight(TypedDict):
    tenant: str
    since: str
    until: str
    headline: str
    total: Tally
    tasks: list[TaskNight]
    # The newest runs that failed, were refused or missed, had something blocked or left a
    # conflict, and how many there are in all. Of a task's skipped times only the latest is listed.
    trouble: list[Record]
    trouble_count: int
    problems: list[NightProblem]  # The same runs by cause, the worst first.
    problem_count: int
    results: list[Result]  # Those with a delivery first, then those with files.
    waiting_count: int  # Held runs, unapproved tasks, paused schedules and failing channels.
    held: list[Record]  # At a gate or paused, so waiting for a person.
    unapproved: list[str]  # Tasks with a revision that waits for review.
    paused_schedules: list[str]
    failing_channels: list[ChannelInfo]
    faults: list[str]  # What is wrong with Midwatch itself now.
    incidents: list[IncidentInfo]  # When in the period such a fault held up work. Oldest first.


def yesterday_evening(now: datetime) -> datetime:
    """18:00 yesterday, in the time zone of `now`."""
    return datetime.combine(now.date() - timedelta(days=1), EVENING, now.tzinfo)


def headline(night: Overnight) -> str:
    def counted(number: int, noun: str, verb: str) -> str:
        spelled = _NUMBERS[number] if number < len(_NUMBERS) else f"{number:,}"
        return f"{spelled} {noun} {verb}s" if number == 1 else f"{spelled} {noun}s {verb}"

    if night["waiting_count"]:
        return f"{counted(night['waiting_count'], 'thing', 'wait')} for you."
    if night["trouble_count"]:
        return f"{counted(night['trouble_count'], 'run', 'need')} a look."
    if night["faults"]:
        return "Something is wrong."
    if night["incidents"]:
        return "Work was held up."
    return "All is well." if night["total"]["runs"] else "Nothing ran."


def notes(run: Record, now: datetime) -> list[str]:
    """What is wrong with a run, besides its status."""
    counts = (
        (run["egress"]["denied"], "request", " blocked"),
        (len(run["files"]["rejected"]), "file", " not kept"),
        (len(run["files"]["conflicts"]), "conflict", ""),
    )
    due = datetime.fromisoformat(time_of(run))
    is_late = run["status"] == Status.QUEUED and not run["attempts"] and now - due > _LONG_WAIT
    return [
        *(pluralize(count, noun) + rest for count, noun, rest in counts if count),
        *(f"not fully delivered to {d['channel']}" for d in run["deliveries"] if d["error"]),
        *(["not started for over an hour"] if is_late else []),
    ]


def cause(run: Record, now: datetime) -> tuple[object, ...] | None:
    """Equal for runs that went wrong in the same way. None if nothing is wrong."""
    extras = [_COUNT.sub(r"\1", note) for note in notes(run, now)]
    if not extras and severity(run) == _FINE:
        return None
    message = _IDS_AND_NUMBERS.sub("", run["message"] or "")
    return run["status"], run["reason"], run["exit_code"], message, *extras


def severity(run: Record) -> int:
    """A sort key: failed runs come first, then refused ones, then skipped ones, then the rest."""
    if run["status"] == Status.FAILED or run["reason"] == "terminated":
        return 0
    return 1 if run["status"] == Status.REFUSED else 2 if run["reason"] in SKIPS else _FINE


def time_of(run: Record) -> str:
    """A run's sort key: its due time if a schedule started it, and otherwise when it ran."""
    due = run["scheduled_for"] or run["queued_at"]
    if run["trigger"] == Trigger.SCHEDULE:
        return due
    is_queued = run["status"] == Status.QUEUED
    return run["started_at"] or (max(due, run["queued_at"]) if is_queued else run["queued_at"])
