"""Commands: review."""

import typer

app = typer.Typer()
