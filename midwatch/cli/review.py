"""Commands that review, approve and revoke tasks."""

import os
from collections.abc import Iterable
from typing import Annotated

import typer

from midwatch.cli.dependencies import after_approval
from midwatch.cli.framework import Invocation, TaskName, command, say
from midwatch.cli.review_layout import Row, rows
from midwatch.model.errors import Invalid
from midwatch.model.text.escape import visible

app = typer.Typer()


@command(app, example="midwatch review nightly-report | less")
def review(cli: Invocation, task: TaskName) -> None:
    """Show a task's newest revision: code, permissions, changes and red flags."""
    found = cli.client.reviews.get(task)
    cli.show(found)
    if not cli.json:
        print_rows(rows(found), err=False)


@command(
    app, example="midwatch approve nightly-report\nmidwatch approve backup --digest sha256:..."
)
def approve(
    cli: Invocation,
    task: TaskName,
    digest: Annotated[
        str | None,
        typer.Option(metavar="D", help="Do not ask: approve it if this is its whole digest."),
    ] = None,
) -> None:
    """Show a task's newest revision, and ask whether it may run."""
    if digest is not None:
        cli.show(cli.client.tasks.approve(task, digest), lambda _: [f"Approved {task}."])
        after_approval(cli, task)
    elif not cli.interactive:
        cli.client.tasks.get(task)  # If there is no such task, report that instead.
        raise Invalid(
            f"There is no terminal to ask at; read `midwatch review {task}`, and pass the digest "
            "at its end with --digest."
        )
    elif not prompt_approval(cli, task):
        raise typer.Exit(1)


@command(app, example="midwatch revoke nightly-report")
def revoke(cli: Invocation, task: TaskName) -> None:
    """Withdraw a task's approval, and end its live runs."""
    revoked = cli.client.tasks.revoke(task)
    cli.show(revoked, lambda _: [f"{task} will not run until it is approved again."])


def prompt_approval(cli: Invocation, task: str) -> bool:
    """Show the review at the terminal and ask. Returns whether that revision is now approved."""
    found = cli.client.reviews.get(task)
    if found["approved_digest"] == found["digest"]:
        say(f"{task} is approved as it is.")
        return True
    print_rows(rows(found), err=True)
    if not typer.confirm(f"\nApprove {task}?", err=True):
        say(f"{task} was not approved.")
        return False
    # Approve the digest that was shown, so that a revision applied meanwhile is refused.
    cli.client.tasks.approve(task, found["digest"])
    say(f"Approved {task}.")
    after_approval(cli, task)
    return True


def print_rows(laid_out: Iterable[Row], *, err: bool) -> None:
    coloured = not os.environ.get("NO_COLOR")
    for margin, text, colour in laid_out:
        line = visible(margin + text)
        if colour and coloured:
            line = typer.style(line, bold=True) if colour == "bold" else typer.style(line, colour)
        typer.echo(line, err=err)
