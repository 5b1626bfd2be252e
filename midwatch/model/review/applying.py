"""What `apply` did to each task, or with a dry run, would do."""

from typing import Literal

from typing_extensions import TypedDict

from midwatch.model.review.comparison import Contents, sources
from midwatch.model.review.types import Change
from midwatch.model.runs.run import TaskView


class Difference(TypedDict):
    place: str  # A file of the skill, `command` or `settings`.
    change: Change
    diff: list[str]


class Applied(TaskView):
    action: Literal["created", "updated", "unchanged", "removed"]
    differences: list[Difference]  # From the newest revision so far. Only a dry run has them.


def removed(task: TaskView) -> Applied:
    return {**task, "warnings": [], "action": "removed", "differences": []}


def differences(new: Contents, old: Contents) -> list[Difference]:
    return [
        {"place": source["place"], "change": source["change"], "diff": source["diff"]}
        for source in sources(new, old)
        if source["change"]
    ]
