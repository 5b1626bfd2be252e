"""An installation as a folder: its records in one SQLite file, and its objects, still sealed.

The master key is never in it. Temporal's state is not either, as the records can rebuild it.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from midwatch.home import write_private
from midwatch.model.errors import Conflict, Damaged, Invalid, NotFound
from midwatch.model.files.types import BackedUp, Copied
from midwatch.records import logs, packs, tenants, versions
from midwatch.records.copying import copy_rows
from midwatch.records.database import Database
from midwatch.records.migrations import migrate
from midwatch.records.schedules import states
from midwatch.service.admin import recovery
from midwatch.service.context import Context
from midwatch.service.workspaces import skills
from midwatch.service.workspaces.commit import repair_markers
from midwatch.service.workspaces.store import Store
from midwatch.storage import layout
from midwatch.storage.blobs import Blobs
from midwatch.storage.keyring import INSTALLATION

_FORMAT = 1
_LABEL, _RECORDS, _OBJECTS = "backup.json", "records.db", "objects"
_KEY_OR_BLOB = re.compile(r"keys/\w+|tenants/\w+/blobs/\w+")
_AT_ONCE = 4


def back_up(ctx: Context, folder: Path) -> BackedUp:
    """Safe while the installation works. An earlier backup there is whole until this one is."""
    ctx.keyring.tenants()  # A backup that the master key does not open would be no backup.
    _claim(folder, ctx.keyring.of(INSTALLATION).id.hex())
    with TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts, _RECORDS)
        with closing(_database(draft)) as copy:
            with ctx.db.read() as source, copy.write("schema") as target:
                copy_rows(source, target)
            # After the records, so that every log and skill which they name is in the listing.
            listed = {found.name: found.size for found in ctx.bucket.list()}
            sizes, keys = _needed(copy), _keys(copy)
            if lost := sorted(keys - listed.keys()):
                raise _missing(lost[0])
            owners = _blobs(ctx, copy)
        lost_blobs = owners.keys() - listed.keys()
        extras = {name: size for name, size in listed.items() if _KEY_OR_BLOB.fullmatch(name)}

        def fetch(name: str, size: int) -> None:
            path = folder / _OBJECTS / name
            if name.startswith(layout.KEYS) or _size(path) != size:
                try:
                    content = ctx.bucket.get(name)
                except NotFound:
                    if name in keys or name not in extras:
                        raise _missing(name) from None
                    return
                if name in owners and not _opens(ctx, owners[name], name, content):
                    lost_blobs.add(name)
                    return
                if len(content) != size:
                    raise Damaged(
                        f"{name} has {len(content)} bytes in the bucket and should have {size}; "
                        "put it back from an earlier backup."
                    )
                write_private(path, content)

        sizes |= extras
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(fetch, sizes, sizes.values()))
        draft.replace(folder / _RECORDS)
    held = _objects(folder)
    wanted = sizes.keys() | lost_blobs  # Of those, this folder has the last copies there are.
    for name in held.keys() - wanted:
        (folder / _OBJECTS / name).unlink()
        del held[name]
    warnings = _warnings(folder, lost_blobs & held.keys(), lost_blobs - held.keys())
    return {"objects": len(held), "bytes": sum(held.values()), "warnings": warnings}


def restore(ctx: Context, folder: Path) -> Copied:
    """Fill an installation that has no tenant yet. If this is cut short, it can be repeated."""
    if _label(folder) is None or not (folder / _RECORDS).exists():
        raise Invalid(f"{folder} is not a whole backup; name one that `midwatch backup` finished.")
    sizes = _objects(folder)
    _require(folder, {layout.key(INSTALLATION)} - sizes.keys())
    ctx.keyring.check((folder / _OBJECTS / layout.key(INSTALLATION)).read_bytes())
    migrate(ctx.db)
    ctx.bucket.ensure()
    with ctx.db.read() as tx:
        in_use = tenants.every(tx) or any(k.name not in sizes for k in ctx.bucket.list(layout.KEYS))
    if in_use:
        raise Conflict("This installation holds data already; restore into a new MIDWATCH_HOME.")
    # On a copy, since an older backup's schema must be brought up to date.
    with TemporaryDirectory(dir=ctx.settings.home) as drafts:
        draft = Path(copyfile(folder / _RECORDS, Path(drafts, _RECORDS)))
        with closing(_database(draft)) as copy:
            _require(folder, _keys(copy) - sizes.keys())
            _require(folder, {n for n, size in _needed(copy).items() if sizes.get(n) != size})

            def send(name: str) -> None:
                ctx.bucket.put(name, (folder / _OBJECTS / name).read_bytes())

            with ThreadPoolExecutor(_AT_ONCE) as threads:
                list(threads.map(send, sizes))
            with copy.read() as source, ctx.db.write("schema") as target:
                copy_rows(source, target)
                restored = {tenant.id for tenant in tenants.every(source)}
                # This bucket may have no markers yet, and this Temporal no schedules.
                target.execute(sa.update(versions.versions).values(marked=False))
                target.execute(sa.update(states).values(set_at=None, pause_unsent=True))
    # The old bucket has later versions. Left out, their numbers would be used again, and a
    # `recover` would one day put the rest of them on top of the new history.
    for tenant_id in restored:
        recovery.catch_up(Store(ctx, tenant_id), [])
    repair_markers(ctx)
    return {"objects": len(sizes), "bytes": sum(sizes.values())}


def _claim(folder: Path, installation: str) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (label := _label(folder)) != installation:
        if label or any(folder.iterdir()):
            raise Conflict(f"{folder} is not empty, nor this installation's backup; name another.")
        about = {"format": _FORMAT, "installation": installation}
        write_private(folder / _LABEL, json.dumps(about).encode())


def _label(folder: Path) -> str | None:
    """Which installation this folder is a backup of."""
    try:
        about = json.loads((folder / _LABEL).read_bytes())
        written_as, installation = about["format"], str(about["installation"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if written_as != _FORMAT:
        raise Conflict(f"{folder} was written by a newer Midwatch; upgrade this one.")
    return installation


def _database(path: Path) -> Database:
    database = Database(f"sqlite:///{path.absolute()}")
    try:
        migrate(database)
    except sa.exc.DatabaseError:
        database.close()
        raise Damaged(f"The backup's {_RECORDS} is damaged; copy it again.") from None
    return database


def _needed(records: Database) -> dict[str, int]:
    with records.read() as tx:
        return {
            layout.pack(tenant.id, pack_id): size
            for tenant in tenants.every(tx)
            for pack_id, size in packs.sizes(tx, tenant.id).items()
        }


def _keys(records: Database) -> set[str]:
    with records.read() as tx:
        return {layout.key(owner) for owner in (INSTALLATION, *(t.id for t in tenants.every(tx)))}


def _blobs(ctx: Context, records: Database) -> dict[str, str]:
    """The objects of all logs and skills, each with its tenant."""
    owners: dict[str, str] = {}
    with records.read() as tx:
        for tenant in tenants.every(tx):
            stored_as = Blobs(ctx.bucket, ctx.keyring, tenant.id).stored_as
            owners |= {stored_as(blob): tenant.id for blob in logs.blobs(tx, tenant.id)}
            owners |= dict.fromkeys(skills.objects(ctx, tx, tenant.id), tenant.id)
    return owners


def _opens(ctx: Context, tenant_id: str, name: str, content: bytes) -> bool:
    try:
        ctx.keyring.of(tenant_id).open(name, content)
    except Damaged:
        return False
    return True


def _warnings(folder: Path, saved: set[str], gone: set[str]) -> list[str]:
    """A log that is lost for good must not stop every later backup, so these are no errors."""
    remedies = {
        f"they are kept in {folder / _OBJECTS}, so copy them back from there": saved,
        "this backup lacks them too, so look in an older one, or apply the tasks again": gone,
    }
    return [
        f"Logs or skills are lost or damaged in the bucket ({len(names)}, such as {min(names)}); "
        f"{remedy}."
        for remedy, names in remedies.items()
        if names
    ]


def _missing(name: str) -> Conflict:
    return Conflict(
        f"{name} is not in the bucket; if a prune or `tenant rm` ran meanwhile, back up again, "
        "and if not, put it back from an earlier backup."
    )


def _require(folder: Path, lacking: set[str]) -> None:
    if lacking:
        raise Damaged(f"{folder / _OBJECTS / min(lacking)} is missing or cut off; copy it again.")


def _objects(folder: Path) -> dict[str, int]:
    top = folder / _OBJECTS
    found = (Path(inside, name) for inside, _, names in os.walk(top) for name in names)
    return {path.relative_to(top).as_posix(): path.stat().st_size for path in found}


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None
