"""Backup and restore. A backup is a folder with the records in SQLite and the encrypted objects.

It never holds the master key. Nor does it hold Temporal's state, which the records can rebuild.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from shutil import copyfile, rmtree
from tempfile import TemporaryDirectory

from midwatch.home import write_private
from midwatch.model.errors import Conflict, Damaged, Invalid, NotFound, OverLimit
from midwatch.model.files.types import BackedUp, Copied
from midwatch.model.units import rounded_size
from midwatch.records import logs, packs, tenants
from midwatch.records.copying import copy_rows, mark_unsynced, open_backup, tenant_ids_in
from midwatch.records.database import Database
from midwatch.records.migrations import migrate
from midwatch.service import disk
from midwatch.service.admin import backup_schedule, recovery
from midwatch.service.context import Context
from midwatch.service.workspaces import deletion, skills
from midwatch.service.workspaces.commit import repair_markers
from midwatch.service.workspaces.store import Store
from midwatch.storage import layout
from midwatch.storage.blobs import Blobs
from midwatch.storage.keyring import INSTALLATION

_FORMAT = 1
_MANIFEST, _RECORDS, _OBJECTS = "backup.json", "records.db", "objects"
_KEY_OR_BLOB = re.compile(r"keys/\w+|tenants/\w+/blobs/\w+")
_THREADS = 4
_TEMP_PREFIX = "tmp"


def back_up(ctx: Context, folder: Path) -> BackedUp:
    """Safe on a live installation. An earlier backup there stays valid until this one is done."""
    ctx.keyring.tenants()  # Fail now if the master key could not decrypt the backup.
    began = ctx.now()
    try:
        _prepare_folder(folder, ctx.keyring.of(INSTALLATION).id.hex())
        with _locked(folder):
            copied = _update(ctx, folder)
    except OSError as error:
        raise Invalid(
            f"{folder} cannot be written ({error.strerror}); check its disk and its permissions."
        ) from None
    backup_schedule.record(ctx, folder, taken_at=began, finished_at=ctx.now(), error=None)
    return copied


def is_backup(folder: Path) -> bool:
    return _installation_of(folder) is not None and (folder / _RECORDS).exists()


def shares_disk_with_home(ctx: Context, folder: Path) -> bool:
    home = ctx.settings.home
    return home.exists() and home.stat().st_dev == folder.stat().st_dev


def _update(ctx: Context, folder: Path) -> BackedUp:
    _check_room(ctx, folder, _size(folder / _RECORDS) or 0)
    with deletion.postponed(ctx), TemporaryDirectory(prefix=_TEMP_PREFIX, dir=folder) as temp_dir:
        temp_db = Path(temp_dir, _RECORDS)
        with closing(open_backup(temp_db)) as copy:
            with ctx.db.read() as source, copy.write("schema") as target:
                copy_rows(source, target)
            # List after copying the records, so that every log and skill they name is listed.
            listed = {found.name: found.size for found in ctx.bucket.list()}
            sizes, keys = _pack_sizes(copy), _key_objects(copy)
            if lost := sorted(keys - listed.keys()):
                raise _missing(lost[0])
            _check_no_tenant_is_lost(folder, listed.keys() - keys)
            owners = _blob_owners(ctx, copy)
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
                if name in owners and not _decrypts(ctx, owners[name], name, content):
                    lost_blobs.add(name)
                    return
                if len(content) != size:
                    raise Damaged(
                        f"{name} has {len(content)} bytes in the bucket and should have {size}; "
                        "put it back from an earlier backup."
                    )
                write_private(path, content)

        sizes |= extras
        _check_room(ctx, folder, sum(sizes[name] for name in sizes.keys() - _objects(folder)))
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(fetch, sizes, sizes.values()))
        temp_db.replace(folder / _RECORDS)
    present = _objects(folder)
    wanted = sizes.keys() | lost_blobs  # This folder may hold the only copies of the lost blobs.
    for name in present.keys() - wanted:
        (folder / _OBJECTS / name).unlink()
        del present[name]
    warnings = _warnings(folder, lost_blobs & present.keys(), lost_blobs - present.keys())
    return {"objects": len(present), "bytes": sum(present.values()), "warnings": warnings}


def restore(ctx: Context, folder: Path) -> Copied:
    """Fill an installation that has no tenant yet. It is safe to repeat after an interruption."""
    if not is_backup(folder):
        raise Invalid(
            f"{folder} is not a complete backup; name one that `midwatch backup` finished."
        )
    sizes = _objects(folder)
    _require(folder, {layout.key(INSTALLATION)} - sizes.keys())
    ctx.keyring.check((folder / _OBJECTS / layout.key(INSTALLATION)).read_bytes())
    migrate(ctx.db)
    ctx.bucket.ensure()
    with ctx.db.read() as tx:
        in_use = tenants.every(tx) or any(k.name not in sizes for k in ctx.bucket.list(layout.KEYS))
    if in_use:
        raise Conflict("This installation holds data already; restore into a new MIDWATCH_HOME.")
    # Work on a copy, because an older backup's schema must be migrated.
    with TemporaryDirectory(dir=ctx.settings.home) as temp_dir:
        temp_db = Path(copyfile(folder / _RECORDS, Path(temp_dir, _RECORDS)))
        with closing(open_backup(temp_db)) as copy:
            _require(folder, _key_objects(copy) - sizes.keys())
            _require(folder, {n for n, size in _pack_sizes(copy).items() if sizes.get(n) != size})

            def send(name: str) -> None:
                ctx.bucket.put(name, (folder / _OBJECTS / name).read_bytes())

            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(send, sizes))
            with copy.read() as source, ctx.db.write("schema") as target:
                copy_rows(source, target)
                restored = {tenant.id for tenant in tenants.every(source)}
                mark_unsynced(target)
    # A reused bucket may hold versions newer than the backup. Unless they are recorded now, their
    # numbers would be reused, and a later `recover` would put the rest on top of the new history.
    for tenant_id in restored:
        recovery.import_from_bucket(Store(ctx, tenant_id), [])
    repair_markers(ctx)
    return {"objects": len(sizes), "bytes": sum(sizes.values())}


def _prepare_folder(folder: Path, installation: str) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (existing := _installation_of(folder)) != installation:
        if existing or any(entry.name != "lost+found" for entry in folder.iterdir()):
            raise Conflict(f"{folder} is not empty, nor this installation's backup; name another.")
        manifest = {"format": _FORMAT, "installation": installation}
        write_private(folder / _MANIFEST, json.dumps(manifest).encode())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Of two backups at once, each would delete objects that only the other one needs."""
    with open(folder / _MANIFEST, "r+b") as manifest:  # NFS locks only files open for writing.
        try:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"Another backup to {folder} is running; wait for it to end.") from None
        for left_by_a_crash in folder.glob(f"{_TEMP_PREFIX}*/{_RECORDS}"):
            rmtree(left_by_a_crash.parent)
        yield


def _check_room(ctx: Context, folder: Path, needed: int) -> None:
    if shares_disk_with_home(ctx, folder) and needed > disk.room(ctx.settings):
        raise OverLimit(
            f"The backup needs {rounded_size(needed)} more on the home's disk, which would use up "
            "its `disk_reserve`; back up to another disk."
        )


def _check_no_tenant_is_lost(folder: Path, unrecorded: set[str]) -> None:
    """Removing a tenant destroys its key. A key with no tenant means that records were lost."""
    keys = {name for name in unrecorded if name.startswith(layout.KEYS)}
    if keys and is_backup(folder) and keys & {*map(layout.key, tenant_ids_in(folder / _RECORDS))}:
        raise Conflict(
            f"{folder} has tenants that the database has lost, so it is left as it is; "
            "restore from it, or back up to another folder."
        )


def _installation_of(folder: Path) -> str | None:
    """The id of the installation that this folder is a backup of, if it is a backup."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        written_as, installation = manifest["format"], str(manifest["installation"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if written_as != _FORMAT:
        raise Conflict(f"{folder} was written by a newer Midwatch; upgrade this one.")
    return installation


def _pack_sizes(records: Database) -> dict[str, int]:
    with records.read() as tx:
        return {
            layout.pack(tenant.id, pack_id): size
            for tenant in tenants.every(tx)
            for pack_id, size in packs.sizes(tx, tenant.id).items()
        }


def _key_objects(records: Database) -> set[str]:
    with records.read() as tx:
        return {layout.key(owner) for owner in (INSTALLATION, *(t.id for t in tenants.every(tx)))}


def _blob_owners(ctx: Context, records: Database) -> dict[str, str]:
    """The objects of all logs and skills, each with its tenant."""
    owners: dict[str, str] = {}
    with records.read() as tx:
        for tenant in tenants.every(tx):
            stored_as = Blobs(ctx.bucket, ctx.keyring, tenant.id).stored_as
            owners |= {stored_as(blob): tenant.id for blob in logs.blobs(tx, tenant.id)}
            owners |= dict.fromkeys(skills.objects(ctx, tx, tenant.id), tenant.id)
    return owners


def _decrypts(ctx: Context, tenant_id: str, name: str, content: bytes) -> bool:
    try:
        ctx.keyring.of(tenant_id).open(name, content)
    except Damaged:
        return False
    return True


def _warnings(folder: Path, saved: set[str], gone: set[str]) -> list[str]:
    """These are warnings, because one lost log must not fail every later backup."""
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
        f"{name} is not in the bucket; if `tenant rm` ran meanwhile, back up again, "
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
