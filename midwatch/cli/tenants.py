"""Commands: tenants."""

import typer

app = typer.Typer()
