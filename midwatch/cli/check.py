"""`check` and `schema`, which need no server."""

import json
from pathlib import Path
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, command, say
from midwatch.model.units import pluralize

app = typer.Typer()


@command(app, example="midwatch check\nmidwatch check jobs/nightly.yaml")
def check(
    cli: Invocation,
    file: Annotated[Path, typer.Argument(help="The task file.")] = Path("midwatch.yaml"),
) -> None:
    """Find every error in a task file and its skills, with no server.

    Exits with 1 if there is one. `apply --dry-run` also checks what only the server knows.
    """
    from midwatch.client.taskfile import load_task_file

    found = load_task_file(file)
    cli.show(
        {
            "file": str(file),
            "ok": not found.errors,
            "tasks": found.names,
            "errors": [problem._asdict() for problem in found.errors],
            "warnings": [problem._asdict() for problem in found.warnings],
        },
        lambda _: [*map(str, found.errors), *(f"Warning: {each}" for each in found.warnings)],
    )
    if found.errors:
        say(f"{file} has {pluralize(len(found.errors), 'error')}.")
        raise typer.Exit(1)
    say(f"{file} is valid, and has {pluralize(len(found.names), 'task')}.")


@command(app, example="midwatch schema > midwatch.schema.json")
def schema(cli: Invocation) -> None:
    """Print the JSON Schema of a task file, for an editor."""
    from midwatch.model.taskfile.schema import task_file_schema

    cli.show(task_file_schema(), lambda found: json.dumps(found, indent=2).splitlines())
