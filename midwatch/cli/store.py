"""Commands: backup, restore, recovery and key rotation. They run on the server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from midwatch.cli.framework import Invocation, command, say
from midwatch.home import default_home, write_private
from midwatch.model.errors import Conflict, Damaged
from midwatch.model.units import pluralize, rounded_size

if TYPE_CHECKING:
    from midwatch.model.files.types import Copied
    from midwatch.service.context import Context

app = typer.Typer()

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The backup's folder.")]
_Key = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Your copy of the key, if it is not in place.")
]


@command(app, example="midwatch backup /mnt/backups/midwatch")
def backup(cli: Invocation, folder: _Folder) -> None:
    """Copy all records and stored objects to a folder, or bring that copy up to date."""
    from midwatch.service.admin.backup import back_up

    with _ctx() as ctx:
        copied = back_up(ctx, folder)
        cli.show(copied, lambda _: [f"{folder} holds {_amount(copied)}."])
        for warning in copied["warnings"]:
            say(warning)
        say(f"The master key is not in it; back up {ctx.settings.master_key_path} separately.")


@command(app, example="midwatch restore /mnt/backups/midwatch --master-key ./master.key")
def restore(cli: Invocation, folder: _Folder, master_key: _Key = None) -> None:
    """Fill a new installation from a backup."""
    from midwatch.service.admin import backup

    with _ctx(down=True, master_key=master_key) as ctx:
        copied = backup.restore(ctx, folder)
    cli.show(copied, lambda _: [f"Restored {_amount(copied)}; start it with `midwatch up`."])


@command(app, example="midwatch recover --master-key ./master.key")
def recover(
    cli: Invocation,
    master_key: _Key = None,
    tier: Annotated[str, typer.Option(metavar="NAME", help="For the tenants it finds.")] = "power",
) -> None:
    """Get every workspace back from the bucket and the master key, when the database is lost."""
    from midwatch.service.admin import recovery

    with _ctx(down=True, master_key=master_key) as ctx:
        found = recovery.recover(ctx, tier)
    summary = (
        f"Recovered {pluralize(found['versions'], 'version')}, of: {', '.join(found['tenants'])}."
    )
    cli.show(found, lambda _: [*found["problems"], summary])
    if found["problems"]:
        raise Damaged("Some objects are damaged; `midwatch files verify` shows the files affected.")


@command(app, "rotate-key", example="midwatch rotate-key")
def rotate_key(cli: Invocation) -> None:
    """Replace the master key. No file is rewritten, and the stack may be up."""
    from midwatch.service.admin.recovery import rotate_master_key

    with _ctx() as ctx:
        count, path = rotate_master_key(ctx), ctx.settings.master_key_path
    keys = pluralize(count, "key is", "keys are")
    cli.show({"keys": count}, lambda _: [f"{keys} now wrapped by the new one in {path}."])
    say("Copy it to every other host, and back it up. Earlier backups need the old key.")


@contextmanager
def _ctx(*, down: bool = False, master_key: Path | None = None) -> "Iterator[Context]":
    """Open the store. `master_key` is installed only after the command has succeeded with it."""
    from midwatch.service.context import open_context
    from midwatch.stack import lifecycle, state

    if down and state.supervisor_pid(default_home()):
        raise Conflict("The stack is up; stop it with `midwatch down` first.")
    with lifecycle.store_only() as settings:
        key_path = settings.master_key_path
        if master_key and key_path.exists() and key_path.read_bytes() != master_key.read_bytes():
            raise Conflict(f"There is another master key in {key_path}; move that one away first.")
        with open_context(
            settings.model_copy(update={"master_key_file": master_key or key_path})
        ) as ctx:
            yield ctx
        if master_key and not key_path.exists():
            write_private(key_path, master_key.read_bytes())


def _amount(copied: "Copied") -> str:
    objects = pluralize(copied["objects"], "object")
    return f"the records and {objects} ({rounded_size(copied['bytes'])})"
