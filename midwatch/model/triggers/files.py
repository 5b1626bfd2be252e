"""When changes to files start a run."""

import json
from collections.abc import Iterable
from datetime import datetime, timedelta

from midwatch.model.files import paths
from midwatch.model.files.globs import Globs
from midwatch.model.files.tree import Change, is_folder, same_content
from midwatch.model.task import TaskSpec

QUIET = timedelta(seconds=5)
MAX_DELAY = timedelta(minutes=1)
MAX_ROUNDS = 3  # How often a task may run in one chain of runs that start each other.


def watched(spec: TaskSpec) -> Globs:
    return Globs("triggers.files", spec.triggers.files)


def check_task(spec: TaskSpec) -> None:
    watched(spec)


def burst_is_over(first: datetime, last: datetime, now: datetime) -> bool:
    return now - last >= QUIET or now - first >= MAX_DELAY


def touched(globs: Globs, changes: Iterable[Change]) -> set[bytes]:
    """The watched files and links that were added, changed or deleted."""
    return {
        path
        for path, before, after in changes
        if any(node and not is_folder(node) for node in (before, after))
        and not same_content(before, after)
        and globs.match(path)
    }


def event(version: int, changed: Iterable[bytes]) -> bytes:
    return json.dumps(
        {"version": version, "paths": [*map(paths.to_text, sorted(changed))]}
    ).encode()
