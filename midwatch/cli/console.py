"""Commands: console."""

import typer

app = typer.Typer()
