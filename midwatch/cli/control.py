"""Commands: control."""

import typer

app = typer.Typer()
