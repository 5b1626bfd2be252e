"""Commands: tasks."""

import typer

app = typer.Typer()
