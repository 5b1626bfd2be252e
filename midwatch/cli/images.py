"""Commands: images."""

import typer

app = typer.Typer()
