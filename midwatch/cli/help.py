"""The list of commands in `--help`, and `--version`."""

from inspect import cleandoc
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

_SECTIONS = {
    "Get started": "demo init login up down status doctor completion",
    "Write tasks": "check try apply tasks deps schema",
    "Approve": "review approve revoke gates",
    "Start runs": "run schedule backfill retry webhook",
    "See what happened": "overnight runs show logs wait calls transcript audit console",
    "Control a live run": "cancel pause resume restrict",
    "Files, secrets and notifications": "files undo secret channel",
    "Tenants and billing": "tenant key usage billing",
    "Operate a server": "service setup serve worker image backup restore recover rotate-key",
}


class Commands(TyperGroup):
    """Lists commands with the whole first sentence of their help, wrapped and never cut off."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        listed = {name: command for name, command in self.commands.items() if not command.hidden}
        width = max(map(len, listed), default=0)
        sections = {} if ctx.parent else {t: names.split() for t, names in _SECTIONS.items()}
        for title, names in (sections | {"Other" if sections else "Commands": [*listed]}).items():
            rows = [
                (name.ljust(width), _first_sentence(listed.pop(name).help or ""))
                for name in names
                if name in listed
            ]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _first_sentence(text: str) -> str:
    paragraph = " ".join(cleandoc(text).partition("\n\n")[0].split())
    return paragraph.partition(". ")[0].removesuffix(".") + "."


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"midwatch {version('midwatch')}")
        raise typer.Exit


def global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
