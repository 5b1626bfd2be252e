"""Commands: schedules."""

import typer

app = typer.Typer()
