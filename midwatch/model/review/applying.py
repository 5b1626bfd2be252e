"""What `apply` did to each task, or with a dry run, would do."""

from midwatch.model.review.comparison import Contents, sources
from midwatch.model.runs.run import Difference, TaskView


def removed(task: TaskView) -> TaskView:
    return {**task, "warnings": [], "action": "removed", "differences": []}


def differences(new: Contents, old: Contents) -> list[Difference]:
    return [
        {"place": source["place"], "change": source["change"], "diff": source["diff"]}
        for source in sources(new, old)
        if source["change"]
    ]
