"""Pipeline runs and backfills, as the API gives them."""

from collections.abc import Iterator
from enum import StrEnum

from typing_extensions import TypedDict

from midwatch.model.runs.run import Record

MAX_PARALLEL = 100


class PipelineTask(TypedDict):
    task: str
    after: list[str]
    run: Record | None  # Its newest in this pipeline run.


class Pipeline(TypedDict):
    id: str
    scheduled_for: str | None
    tasks: list[PipelineTask]  # Parents first.


class BackfillStatus(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"  # A run was refused, so later ones would be refused too.
    CANCELLED = "cancelled"


class BackfillPlan(TypedDict):
    task: str
    due: int  # How many due times those days have.
    count: int  # How many of them would run.
    times: list[str]
    runs: int  # The most runs that it takes, with the task's ancestors and followers.
    runs_left: int | None  # Of the tier's runs_per_month. None is no limit.


class BackfillView(TypedDict):
    """The counts are of due times."""

    id: str
    task: str
    first: str
    last: str
    status: str
    message: str | None
    total: int
    running: int
    succeeded: int
    failed: int  # Some run for that time did not succeed, which may be a follower's.
    failed_followers: list[str]
    created_at: str
    finished_at: str | None


def summary(backfill: BackfillView) -> str:
    total, succeeded, failed = backfill["total"], backfill["succeeded"], backfill["failed"]
    counts = {"did not": failed, "did not start": total - succeeded - failed - backfill["running"]}
    rest = "".join(f", {count} {what}" for what, count in counts.items() if count)
    days = f"from {backfill['first']} to {backfill['last']}"
    followers = " and of ".join(backfill["failed_followers"])
    again = f"A backfill of {followers}" if followers else "The same backfill again"
    sentences = (
        f"{succeeded} of {total} due times {days} succeeded{rest}.",
        backfill["message"],
        f"{again} runs only what is missing." if rest else None,
    )
    return " ".join(filter(None, sentences))


def as_tree(pipeline: Pipeline) -> Iterator[tuple[str, PipelineTask]]:
    """Each task below its last parent, with the lines that lead to it."""
    place = {node["task"]: index for index, node in enumerate(pipeline["tasks"])}
    below: dict[str | None, list[PipelineTask]] = {}
    for node in pipeline["tasks"]:
        earlier = [name for name in node["after"] if place[name] < place[node["task"]]]
        below.setdefault(max(earlier, key=place.__getitem__, default=None), []).append(node)
    pending = [("", "", node) for node in reversed(below[None])]
    while pending:
        branch, indent, node = pending.pop()
        yield branch, node
        for position, follower in enumerate(reversed(below.get(node["task"], []))):
            first, rest = ("├─ ", "│  ") if position else ("└─ ", "   ")
            pending.append((indent + first, indent + rest, follower))
