"""Commands: secrets."""

import sys
from collections.abc import Iterator
from getpass import getpass
from pathlib import Path
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, command, group, local_time, say, table
from midwatch.model.secrets.types import Hash, Kind, Place, SecretInfo, TaskInventory
from midwatch.model.text.escape import decode_file

app = typer.Typer()
secret = group(
    app,
    "secret",
    "Keep keys that jobs can use and never see.",
    example='echo "$KEY" | midwatch secret set OPENAI_API_KEY',
)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The variable that jobs see.")]
_Shared = Annotated[bool, typer.Option("--shared", help="An operator's key for every tenant.")]


@command(
    secret,
    "set",
    example='echo "$KEY" | midwatch secret set OPENAI_API_KEY\n'
    "midwatch secret set CRM_TOKEN --host api.crm.example < token.txt",
)
def set_secret(
    cli: Invocation,
    name: _Name,
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="H", help="Where it may go. Well-known names have default hosts."),
    ] = None,
    kind: Annotated[Kind | None, typer.Option(help="How the gateway uses it.")] = None,
    places: Annotated[
        str,
        typer.Option(
            "--in",
            metavar="PLACES",
            help="Where it is substituted: header,query,path,body.  [default: header,query]",
            show_default=False,
        ),
    ] = "",
    header: Annotated[
        str | None, typer.Option(metavar="NAME", help="For hmac: where the signature goes.")
    ] = None,
    hash_: Annotated[Hash | None, typer.Option("--hash", help="For hmac.")] = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For hmac: what precedes the signature.")
    ] = None,
    issuer: Annotated[
        str | None, typer.Option(metavar="ID", help="For jwt: the only issuer, such as an app id.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option(metavar="USER", help="For jwt: a user whom jobs may act for.")
    ] = None,
    shared: _Shared = False,
    any_route: Annotated[
        bool, typer.Option("--any-route", help="Do not limit a shared key to inference routes.")
    ] = False,
) -> None:
    """Store the value on standard input. It is never shown again."""
    where = places.lower().replace(",", " ").split()
    if unknown := [place for place in where if place not in set(Place)]:
        raise typer.BadParameter(
            f"{unknown[0]!r} is not one of {', '.join(Place)}.", param_hint="--in"
        )
    info = cli.client.secrets.set(
        name,
        _value(name),
        hosts=[one for listed in host or () for one in listed.split(",")],
        kind=kind,
        places=where,
        header=header,
        hash=hash_,
        prefix=prefix,
        issuer=issuer,
        subject=subject,
        shared=shared,
        any_route=any_route,
    )
    cli.show(info, lambda _: [f"{name} ({info['kind']}) goes to {', '.join(info['hosts'])} only."])


@command(secret, example="midwatch secret ls")
def ls(cli: Invocation) -> None:
    """List the secrets, without their values."""
    found = cli.client.secrets.list()
    cli.show(found, _rows)
    if not (found or cli.json):
        say("There are no secrets yet; add one with `midwatch secret set NAME`.")


@command(secret, example="midwatch secret rm CRM_TOKEN")
def rm(cli: Invocation, name: _Name, shared: _Shared = False) -> None:
    """Remove a secret. Live runs lose it too."""
    cli.client.secrets.remove(name, shared=shared)
    cli.show({"removed": name}, lambda _: [f"Removed {name}."])


@command(
    secret,
    "import",
    example="midwatch secret import .env\n"
    "midwatch secret import .env --only CRM_TOKEN --host api.crm.example",
)
def import_file(
    cli: Invocation,
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    host: Annotated[
        list[str] | None, typer.Option(metavar="H", help="For secrets with no default host.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Import only this, whatever its value.")
    ] = None,
) -> None:
    """Store the secrets of a .env file, all or none."""
    result = cli.client.secrets.import_file(file, hosts=host or (), only=only or ())
    cli.show(result, lambda _: _rows(result["imported"]))
    for skipped in result["skipped"]:
        say(f"Left out {skipped['name']}: {skipped['reason']}.")
    if hostless := [info["name"] for info in result["imported"] if not info["hosts"]]:
        say(
            f"No host is known for {', '.join(hostless)}, so no job can use "
            f"{'them' if hostless[1:] else 'it'} yet; import again with "
            f"`--only {hostless[0]} --host HOST`."
        )
    if not (result["imported"] or result["skipped"]):
        say(f"{file} sets no variable.")


@command(secret, example="midwatch secret inventory")
def inventory(cli: Invocation) -> None:
    """Show the secrets that each task could use, and the real credentials that it could read."""
    found = cli.client.secrets.inventory()
    cli.show(found, lambda _: table(("task", "could", "name", "where"), _inventory_rows(found)))
    if any(task["raw"] for task in found) and not cli.json:
        say("A job sees the real value of what it can read; move those with `secret import`.")
    elif not (found or cli.json):
        say("There are no tasks yet; `midwatch apply` adds them.")


def _value(name: str) -> str:
    """Read the secret's value, without the newline that `echo` or an editor adds."""
    if sys.stdin.isatty():
        return getpass(f"Value of {name} (not shown): ")
    return decode_file(sys.stdin.buffer.read(), "The value").strip("\n")


def _rows(found: list[SecretInfo]) -> list[str]:
    return table(
        ("name", "kind", "hosts", "in", "set"),
        (
            (
                info["name"],
                info["kind"] + (", shared" if info["shared"] else ""),
                ", ".join(info["hosts"]) or None,
                ",".join(info["places"]) or None,
                local_time(info["set_at"]),
            )
            for info in found
        ),
    )


def _inventory_rows(
    found: list[TaskInventory],
) -> Iterator[tuple[str, str, str | None, str | None]]:
    for task in found:
        for usable in task["secrets"]:
            hosts = ", ".join(usable["hosts"]) or "no host that the task may reach"
            yield task["task"], "use", usable["name"], hosts if usable["kind"] else "it is not set"
        for raw in task["raw"]:
            yield task["task"], "READ", raw["name"], raw["path"] or f"the task's {raw['source']}"
        if not (task["secrets"] or task["raw"]):
            yield task["task"], "nothing", None, None
