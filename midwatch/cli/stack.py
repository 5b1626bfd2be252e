"""Commands that run Midwatch itself. They import lazily, since the server code needs Linux."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from midwatch.cli.framework import Invocation, command, group, say, table
from midwatch.home import default_home
from midwatch.model.agent_presets import PRESETS
from midwatch.model.errors import Invalid, Unavailable
from midwatch.model.text.escape import decode_file

if TYPE_CHECKING:
    from midwatch.settings import Settings
    from midwatch.stack.state import State

app = typer.Typer()


@command(app, example="midwatch demo")
def demo(cli: Invocation) -> None:
    """Start the stack if it is down, and run an example job from its files to its report."""
    _require_linux()
    from midwatch.stack import demo, lifecycle

    cli.show(demo.run(lifecycle.up_detached(), quiet=cli.json))


@command(app, example="midwatch init nightly\nmidwatch init --agent claude-code")
def init(
    cli: Invocation,
    folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path(),
    agent: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Write a task for {' or '.join(PRESETS)} instead."),
    ] = None,
) -> None:
    """Write a starter task file and its skill."""
    from midwatch.stack import samples

    written = [str(path) for path in samples.write_starter(folder, agent)]
    cli.show({"files": written}, lambda _: written)
    key = f"`midwatch secret set {PRESETS[agent].secret}`, " if agent else ""
    task = "report" if agent else "hello"
    say(f"Next, in {folder.absolute()}: {key}`midwatch try {task}`, then `midwatch apply`.")


@command(app, example="midwatch login https://midwatch.example < key.txt")
def login(cli: Invocation, url: Annotated[str, typer.Argument(help="The server.")]) -> None:
    """Point this CLI at a server. The API key is asked for, or read from stdin."""
    from getpass import getpass

    from midwatch.client import Client, login

    typed = (
        getpass("API key: ")
        if sys.stdin.isatty()
        else decode_file(sys.stdin.buffer.read(), "stdin")
    )
    if not (key := typed.strip() or os.environ.get("MIDWATCH_API_KEY")):
        raise Invalid("No API key was given; send it on stdin, or set MIDWATCH_API_KEY.")
    with Client(url, key) as client:
        client.usage.list()  # Every role may call this, so it tests only that the key is valid.
    login.save(url, key)
    cli.show({"url": url.rstrip("/")})
    say(f"Logged in to {url}.")


@command(app, example="midwatch up --detach")
def up(
    cli: Invocation,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once it serves, and leave it running.")
    ] = False,
) -> None:
    """Start the embedded stack on loopback, installing whatever it lacks."""
    _require_linux()
    from midwatch.stack import lifecycle

    def ready(state: "State") -> None:
        cli.show(state, _addresses)
        say(f"Midwatch is up; {'`midwatch down`' if detach else 'Ctrl-C'} stops it.")

    if detach:
        ready(lifecycle.up_detached())
    else:
        lifecycle.up(ready)


@command(app, example="midwatch down")
def down(cli: Invocation) -> None:
    """Stop the embedded stack. Its data stays."""
    _require_linux()
    from midwatch.stack import lifecycle

    stopped = lifecycle.down()
    say("Midwatch is down." if stopped else f"No stack was running in {default_home()}.")
    cli.show({"stopped": stopped})


@command(app, example="midwatch status --json")
def status(cli: Invocation) -> None:
    """Show the embedded stack's addresses and processes; exit 1 if it is down."""
    _require_linux()
    from midwatch.stack import state

    home = default_home()
    if now := state.current(home):
        cli.show(now, lambda _: [*_addresses(now), "", *_parts(now)])
    elif state.supervisor_pid(home):
        raise Unavailable("The stack is still starting; `midwatch up --detach` waits for it.")
    else:
        raise Unavailable(f"The stack in {home} is down; start it with `midwatch up --detach`.")


@command(app, example="midwatch doctor")
def doctor(cli: Invocation) -> None:
    """Check each part, and say how to fix what is wrong."""
    _require_linux()
    from midwatch.stack import doctor

    checks = list(doctor.examine())
    rows = [("ok" if c["ok"] else "FAILED", c["part"], c["detail"]) for c in checks]
    cli.show(checks, lambda _: table([], rows))
    if not all(check["ok"] for check in checks):
        raise typer.Exit(1)


service = group(app, "service", "Start the stack at boot.", example="midwatch service install")


@command(service, "install", example="midwatch service install")
def install_service(
    cli: Invocation,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the units.")] = False,
) -> None:
    """Install systemd units that start the stack now and at every boot."""
    _require_linux()
    from midwatch.settings import load_settings
    from midwatch.stack import systemd

    if lost := systemd.uncarried_variables():
        raise Invalid(
            f"The service would not see {', '.join(lost)}; move each to "
            f"{default_home() / 'config.toml'} and unset it."
        )
    units = systemd.units(load_settings())
    if dry_run:
        cli.show(units, lambda _: "\n".join(f"# {n}\n{t}" for n, t in units.items()).splitlines())
        return
    systemd.install()
    cli.show(units)
    say(f"Midwatch is up, and starts at boot as {systemd.unit_name(default_home())}.")


@command(service, "remove", example="midwatch service remove")
def remove_service(cli: Invocation) -> None:
    """Stop the service, and no longer start it at boot. The data stays."""
    _require_linux()
    from midwatch.stack import systemd

    removed = [str(path) for path in systemd.remove(default_home())]
    cli.show({"removed": removed})
    say(f"Removed {' and '.join(removed)}." if removed else "No service was installed.")


@command(app, example="midwatch serve")
def serve(cli: Invocation) -> None:
    """Run the API and the console alone, against the services in the settings."""
    settings = _server_settings()
    from midwatch.api import server

    server.serve(settings)


@command(app, example="midwatch worker")
def worker(cli: Invocation) -> None:
    """Run this host's worker alone, against the services in the settings."""
    settings = _server_settings()
    from midwatch.worker import main

    main.work(settings)


@command(app, example="midwatch setup")
def setup(
    cli: Invocation,
    new_key: Annotated[
        bool, typer.Option("--new-key", help="Make another operator key, if all were lost.")
    ] = False,
) -> None:
    """Prepare external services for `serve` and `worker`, and print the first operator key."""
    _require_linux()
    from midwatch.settings import load_settings
    from midwatch.stack import installation

    settings = load_settings()
    key = installation.set_up(settings, new_key=new_key)
    say(f"Ready. Keep a copy of {settings.master_key_path}: no file can be read without it.")
    if key:
        say("This operator key is shown only once:")
    cli.show({"key": key}, lambda _: [key] if key else [])


def _require_linux() -> None:
    if sys.platform != "linux":
        raise Unavailable(
            "The server needs Linux; run it in a Linux VM, and point this machine at it with "
            "`midwatch login URL`."
        )


def _server_settings() -> "Settings":
    _require_linux()
    from midwatch.settings import load_settings
    from midwatch.telemetry import logs

    settings = load_settings()
    logs.configure(settings)
    return settings


def _addresses(state: "State") -> list[str]:
    rows = [
        ("API and console", state["console_url"]),
        ("Temporal UI", state["temporal_ui_url"]),
        ("Logs", state["logs"]),
    ]
    return table([], rows)


def _parts(state: "State") -> list[str]:
    def shown(name: str, pid: int | None) -> object:
        external = name in state["data_dirs"] and not state["data_dirs"][name]
        return pid or ("external" if external else "restarting")

    return table(["part", "pid"], [(name, shown(name, pid)) for name, pid in state["pids"].items()])
