"""Commands: store."""

import typer

app = typer.Typer()
