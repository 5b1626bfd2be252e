"""Commands: channels."""

import typer

app = typer.Typer()
