"""Commands: files."""

import typer

app = typer.Typer()
