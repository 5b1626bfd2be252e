"""`deps`, and following a build at a terminal."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, TaskName, command, say, table
from midwatch.cli.live_output import Terminal
from midwatch.model.dependencies.types import UNFINISHED, Environment, Package, PackageChange
from midwatch.model.errors import Conflict
from midwatch.model.units import pluralize, rounded_size

app = typer.Typer()


@command(app, example="midwatch deps nightly-chart\nmidwatch deps nightly-chart --update")
def deps(
    cli: Invocation,
    task: TaskName,
    update: Annotated[
        bool, typer.Option("--update", help="Resolve the versions again, and show what changed.")
    ] = False,
    log: Annotated[
        bool, typer.Option("--log", help="Print the installers' output of the latest build.")
    ] = False,
) -> None:
    """List the packages that a task runs with. If they are being installed, wait for that."""
    client = cli.client.dependencies
    found = _finished(cli, client.update(task) if update else client.get(task))
    build = found["build"]
    if log:
        text = build["log"] if build else ""
        cli.show({"task": task, "log": text}, lambda _: text.splitlines())
        return
    if build and build["message"]:
        if update or not found["digest"]:
            raise _failure(found)
        say(f"The latest build failed, so these packages stay. {build['message']}")
    if found["declared"] and not found["digest"]:
        raise Conflict(f"Nothing is installed for {task}; run `midwatch deps {task} --update`.")
    cli.show(found["packages"], _packages)
    if not found["declared"]:
        say(f"{task} declares no packages; the key for that is `dependencies`.")
    elif update and build:
        say("\n".join(_changes(build["changes"])) or "No version changed.")


def after_approval(cli: Invocation, task: str) -> None:
    """At a terminal, follow the build that an approval has started, and raise if it fails."""
    found = cli.client.dependencies.get(task)
    if not found["build"] or found["digest"]:
        return
    if cli.json or not sys.stderr.isatty():
        say(f"Its dependencies are being installed; `midwatch deps {task}` waits for that.")
        return
    found = _finished(cli, found)
    if not found["digest"]:
        raise _failure(found)
    count = pluralize(len(found["packages"]), "package")
    say(f"Installed {count} ({rounded_size(found['size'])}) for {task}.")


def _finished(cli: Invocation, found: Environment) -> Environment:
    task, build = found["task"], found["build"]
    if not build or build["status"] not in UNFINISHED:
        return found
    if not sys.stderr.isatty():
        return cli.client.dependencies.wait(task)
    say(f"Installing the dependencies of {task}.")
    terminal = Terminal(sys.stderr)
    try:
        return cli.client.dependencies.wait(task, lambda text: terminal.write(text.encode()))
    except KeyboardInterrupt:
        say(f"\nInstalling goes on; `midwatch deps {task}` follows it.")
        raise typer.Exit(130) from None


def _failure(found: Environment) -> Conflict:
    message = found["build"]["message"] if found["build"] else None
    return Conflict(f"{message} `midwatch deps {found['task']} --log` shows the whole output.")


def _packages(packages: list[Package]) -> list[str]:
    rows = ((each["ecosystem"], each["name"], each["version"]) for each in packages)
    return table(("ecosystem", "name", "version"), rows)


def _changes(changes: list[PackageChange]) -> Iterator[str]:
    for change in changes:
        name, before, after = change["name"], change["before"], change["after"]
        if before and after:
            yield f"Updated {name} {before} -> {after}"
        else:
            yield f"Added {name} {after}" if after else f"Removed {name} {before}"
