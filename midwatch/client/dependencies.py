"""`client.dependencies`: the installed packages of tasks."""

import time
from collections.abc import Callable
from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.dependencies.types import UNFINISHED, Environment

_POLL_SECONDS = 0.5


class Dependencies(Namespace):
    def get(self, task: str) -> Environment:
        """The packages that the approved revision runs with, and their latest build."""
        return cast(Environment, self._call("GET", "tasks", task, "dependencies"))

    def update(self, task: str) -> Environment:
        """Start a build that resolves the versions again."""
        return cast(Environment, self._call("POST", "tasks", task, "dependencies", "update"))

    def wait(
        self, task: str, on_output: Callable[[str], object] = lambda _text: None
    ) -> Environment:
        """Like `get`, once no build is under way. `on_output` gets what one prints meanwhile."""
        return follow_build(lambda: self.get(task), on_output)


def follow_build(get: Callable[[], Environment], on_output: Callable[[str], object]) -> Environment:
    seen: dict[str, int] = {}
    while build := (found := get())["build"]:
        busy = build["status"] in UNFINISHED
        if busy or build["id"] in seen:
            if new := build["log_size"] - seen.get(build["id"], 0):
                on_output(build["log"][-new:])
            seen[build["id"]] = build["log_size"]
        if not busy:
            break
        time.sleep(_POLL_SECONDS)
    return found
