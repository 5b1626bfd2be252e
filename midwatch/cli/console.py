"""`console`."""

import sys

import typer

from midwatch.cli.framework import Invocation, command, say

app = typer.Typer()


@command(app, example='xdg-open "$(midwatch console)"\nmidwatch console --tenant acme')
def console(cli: Invocation) -> None:
    """Print a link that signs a browser in to the web console, once."""
    cli.show({"url": cli.client.console.link()}, lambda link: [link["url"]])
    if sys.stdout.isatty() and not cli.json:
        say("Open it within ten minutes. It works once.")
