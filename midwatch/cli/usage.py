"""Commands: usage."""

import typer

app = typer.Typer()
