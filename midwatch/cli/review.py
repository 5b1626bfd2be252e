"""Commands that review, approve and revoke tasks."""

from typing import Annotated

import typer

from midwatch.cli.plumbing import Invocation, command

app = typer.Typer()

_Task = Annotated[str, typer.Argument(metavar="TASK")]


@command(app, example="midwatch approve nightly-report --digest sha256:4f1c...")
def approve(
    cli: Invocation,
    task: _Task,
    digest: Annotated[str, typer.Option(metavar="D", help="The digest that you reviewed.")],
) -> None:
    """Let a task's newest revision run."""
    cli.show(cli.client.tasks.approve(task, digest), lambda _: [f"Approved {task}."])


@command(app, example="midwatch revoke nightly-report")
def revoke(cli: Invocation, task: _Task) -> None:
    """Withdraw a task's approval, and end its live runs."""
    cli.show(
        cli.client.tasks.revoke(task), lambda _: [f"{task} will not run until approved again."]
    )
