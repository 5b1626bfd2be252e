"""Commands: secrets."""

import typer

app = typer.Typer()
