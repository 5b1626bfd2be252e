"""`client.tasks`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from midwatch.client.connection import Namespace
from midwatch.model.runs.run import TaskView

if TYPE_CHECKING:
    from midwatch.model.triggers.webhooks import Webhook


class Tasks(Namespace):
    def apply(
        self,
        source: str | os.PathLike[str] | Mapping[str, Mapping[str, Any]] = "midwatch.yaml",
        *,
        prune: bool = False,
        dry_run: bool = False,
    ) -> list[TaskView]:
        """Create or update tasks, all or none: those of a task file, or of a mapping by name.

        `prune` also removes the tasks that were last applied from that file and are not in it.
        """
        from midwatch.client.origin import source_of
        from midwatch.client.taskfile import read_skill, read_task_file

        if isinstance(source, Mapping):
            tasks = {
                name: {
                    "spec": {key: value for key, value in keys.items() if key != "skill"},
                    "skill": read_skill(Path(keys["skill"])) if keys.get("skill") else None,
                }
                for name, keys in source.items()
            }
        else:
            tasks = read_task_file(Path(source))
        origin = None if isinstance(source, Mapping) else source_of(Path(source))
        body = {"tasks": tasks, "source": origin, "prune": prune, "dry_run": dry_run}
        return cast("list[TaskView]", self._call("POST", "tasks", json=body))

    def one_off(self, spec: Mapping[str, Any], *, approve: bool = False) -> TaskView:
        """Create a task that is not listed. Start it by the name that comes back."""
        body = {"spec": dict(spec), "approve": approve}
        return cast(TaskView, self._call("POST", "one-offs", json=body))

    def get(self, name: str) -> TaskView:
        return cast(TaskView, self._call("GET", "tasks", name))

    def approve(self, name: str, digest: str) -> TaskView:
        """Approve the newest revision, but only if it has this digest."""
        return cast(TaskView, self._call("PUT", "tasks", name, "approval", json={"digest": digest}))

    def revoke(self, name: str) -> TaskView:
        """Withdraw approval, and end the task's live runs."""
        return cast(TaskView, self._call("DELETE", "tasks", name, "approval"))

    def remove(self, name: str) -> None:
        self._call("DELETE", "tasks", name)

    def webhook(self, name: str, *, rotate: bool = False) -> "Webhook":
        """The URL and the secret that start the task. With `rotate`, the secret is replaced."""
        return cast(
            "Webhook", self._call("POST", "tasks", name, "webhook", json={"rotate": rotate})
        )

    def list(self) -> list[TaskView]:
        return [*self._pages("tasks")]
