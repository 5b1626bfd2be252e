"""`apply` and `tasks`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, command, listing, say, table
from midwatch.cli.review import prompt_approval
from midwatch.model.errors import Conflict
from midwatch.model.runs.run import TaskView

app = typer.Typer()


@command(app, example="midwatch apply\nmidwatch apply jobs/nightly.yaml --prune --dry-run")
def apply(
    cli: Invocation,
    file: Annotated[Path, typer.Argument(help="The task file.")] = Path("midwatch.yaml"),
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would change.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the tasks that this file no longer names.")
    ] = False,
) -> None:
    """Create or update the tasks in a file, all or none."""
    found = cli.client.tasks.apply(file, prune=prune, dry_run=dry_run)
    applied = [task for task in found if task["action"] != "removed"]
    cli.show(found, _planned if dry_run else _done)
    for task in applied:
        for warning in task["warnings"]:
            say(f"{task['name']}: {warning}")
    if dry_run:
        return
    failed = False
    for task in applied:
        waits = task["digest"] != task["approved_digest"]
        try:
            if waits and not (cli.interactive and prompt_approval(cli, task["name"])):
                say(f"{task['name']} waits for approval: midwatch approve {task['name']}")
        except Conflict as error:  # The other tasks can still be approved.
            say(f"{task['name']}: {error}")
            failed = True
    if failed:
        raise typer.Exit(1)


@listing(app, "tasks", example="midwatch tasks")
def tasks(cli: Invocation) -> None:
    """List the tasks, with their approval and next run."""
    found = cli.client.tasks.list()
    cli.show(found, _lines)
    if not found:
        say("There are no tasks yet; `midwatch init` writes one to start from.")


@command(tasks, example="midwatch tasks rm nightly-report")
def rm(cli: Invocation, name: Annotated[str, typer.Argument(help="The task.")]) -> None:
    """Remove a task and end its live runs. Its records and files stay."""
    cli.client.tasks.remove(name)
    cli.show({"removed": name}, lambda _: [f"Removed {name}."])


def _planned(found: list[TaskView]) -> Iterator[str]:
    changing = [task for task in found if task["action"] != "unchanged"]
    for task in changing:
        yield f"Would {task['action'].removesuffix('d')} {task['name']}"
        for difference in task["differences"]:
            yield f"  {difference['change']} {difference['place']}"
            yield from (f"    {line}" for line in difference["diff"])
    if not changing:
        yield "Nothing would change."


def _done(found: list[TaskView]) -> Iterator[str]:
    yield from _lines([task for task in found if task["action"] != "removed"])
    if removed := [task["name"] for task in found if task["action"] == "removed"]:
        yield f"Removed {', '.join(removed)}."


def _lines(found: list[TaskView]) -> Iterator[str]:
    rows = (
        (
            task["name"],
            _approval(task),
            _when(task),
            "paused" if task["paused"] else task["next_run_local"],
        )
        for task in found
    )
    yield from table(("task", "approval", "runs", "next"), rows)


def _approval(task: TaskView) -> str:
    if task["approved_digest"] is None:
        return "not approved"
    return (
        "approved"
        if task["approved_digest"] == task["digest"]
        else "a change waits; the old one runs"
    )


def _when(task: TaskView) -> str:
    after = ", ".join(parents) if isinstance(parents := task["after"], list) else parents
    return task["in_words"] or (f"after {after}" if after else "on request")
