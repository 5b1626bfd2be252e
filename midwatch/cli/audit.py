"""Commands: audit."""

import typer

app = typer.Typer()
