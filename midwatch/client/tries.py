"""`client.tries`: running a task as it is in a file, with nothing committed or delivered."""

import os
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from midwatch.client.connection import Namespace
from midwatch.model.dependencies.types import Environment
from midwatch.model.errors import NotFound
from midwatch.model.names import nearest
from midwatch.model.review.types import TryReview
from midwatch.model.runs.run import Record

if TYPE_CHECKING:
    from midwatch.model.runs.tries import Learned, Shell

_File = str | os.PathLike[str]


class Tries(Namespace):
    def review(self, task: str, file: _File = "midwatch.yaml") -> TryReview:
        """What `start` would run, and how that differs from this key's last try of the task."""
        return cast(TryReview, self._call("POST", "tries", "review", json=_draft(task, file)))

    def start(
        self,
        task: str,
        file: _File = "midwatch.yaml",
        params: Mapping[str, str] | None = None,
        *,
        digest: str | None = None,
        for_time: str | None = None,
        learn: bool = False,
        shell: "Shell | None" = None,
    ) -> Record:
        """Approve the task as it is in the file for one run. With `digest`, only if it has that."""
        options = {
            "params": dict(params or {}),
            "digest": digest,
            "for": for_time,
            "learn": learn,
            "shell": shell,
        }
        return cast(Record, self._call("POST", "tries", json=_draft(task, file) | options))

    def learned(self, run: str) -> "Learned":
        """The narrowest `allow` and `write` that would have sufficed for a try that has ended."""
        return cast("Learned", self._call("GET", "tries", run, "learned"))

    def dependencies(self, run: str) -> Environment:
        return cast(Environment, self._call("GET", "tries", run, "dependencies"))

    def send_input(self, run: str, number: int, data: bytes, rows: int, columns: int) -> None:
        """Type into a try's shell. `number` counts up from 1, and a repeated one is ignored."""
        body = {
            "number": number,
            "data": b64encode(data).decode(),
            "rows": rows,
            "columns": columns,
        }
        self._call("POST", "tries", run, "input", json=body)


def _draft(task: str, file: _File) -> dict[str, Any]:
    from midwatch.client.taskfile import read_task_file

    tasks = read_task_file(Path(file))
    if task not in tasks:
        near = nearest(task, tasks)
        remedy = f"did you mean {near}?" if near else "name another file with --file."
        raise NotFound(f"{os.fspath(file)} has no task {task}; {remedy}")
    return {"task": task, **tasks[task]}
