"""Commands: the channels that notifications go to."""

import sys
from getpass import getpass
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, command, group, local_time, say, table
from midwatch.model.text.escape import decode_file

app = typer.Typer()
channel = group(
    app,
    "channel",
    "Choose where notifications go.",
    example="echo ntfys://my-topic | midwatch channel add ops",
)

Name = Annotated[str, typer.Argument(metavar="NAME")]


@command(channel, example="echo ntfys://my-topic | midwatch channel add ops")
def add(cli: Invocation, name: Name) -> None:
    """Add a channel, or replace its URL. The Apprise URL comes on stdin."""
    if sys.stdin.isatty():
        url = getpass("Apprise URL (not shown): ")
    else:
        url = decode_file(sys.stdin.buffer.read(), "The input")
    added = cli.client.channels.add(name, url)
    say(f"Added {name} ({added['service']}). Try it with `midwatch channel test {name}`.")
    cli.show(added)


@command(channel, example="midwatch channel test ops")
def test(cli: Invocation, name: Name) -> None:
    """Send a message on a channel now."""
    tried = cli.client.channels.test(name)
    say(f"{name} accepted the message.")
    cli.show(tried)


@command(channel, example="midwatch channel ls")
def ls(cli: Invocation) -> None:
    """List the channels, and how their last delivery went."""
    channels = cli.client.channels.list()
    if not channels:
        say("There is no channel; add one with `midwatch channel add NAME`.")
    rows = [
        (c["name"], c["service"], local_time(c["delivered_at"]), c["waiting"], c["error"])
        for c in channels
    ]
    cli.show(channels, lambda _: table(("name", "service", "delivered", "waiting", "error"), rows))


@command(channel, example="midwatch channel rm ops")
def rm(cli: Invocation, name: Name) -> None:
    """Remove a channel, and its pending notifications."""
    cli.client.channels.remove(name)
    say(f"Removed {name}.")
    cli.show({"removed": name})
