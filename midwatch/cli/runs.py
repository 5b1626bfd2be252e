"""Commands: runs."""

import typer

app = typer.Typer()
