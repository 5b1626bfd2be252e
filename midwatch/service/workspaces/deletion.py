"""Deleting the objects that the records no longer name, unless a backup may still need them."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from midwatch.model.errors import Unavailable
from midwatch.records import backup_leases, packs, unused_blobs
from midwatch.service.batches import BATCH, batches, paced_write
from midwatch.service.context import Context
from midwatch.storage import layout
from midwatch.storage.blobs import Blobs

_LEASE = timedelta(minutes=5)
_SCOPE = "backups"


def delete_unused(ctx: Context, tenant_id: str) -> bool:
    """Returns False if a backup is in progress. A worker deletes the rest after it."""
    # Each list is read before the leases, so a backup that begins later does not name its objects.
    with ctx.db.read() as tx:
        marked = list(packs.sizes(tx, tenant_id, marked=True))
    for pack_ids in batches(marked):
        if _backup_in_progress(ctx):
            return False
        ctx.bucket.delete(layout.pack(tenant_id, pack_id) for pack_id in pack_ids)
        with paced_write(ctx, tenant_id) as tx:
            packs.remove(tx, tenant_id, pack_ids)
    while names := _some_blobs(ctx, tenant_id):
        if _backup_in_progress(ctx):
            return False
        ctx.bucket.delete(map(Blobs(ctx.bucket, ctx.keyring, tenant_id).stored_as, names))
        with paced_write(ctx, tenant_id) as tx:
            unused_blobs.remove(tx, tenant_id, names)
    return True


@contextmanager
def postponed(ctx: Context) -> Iterator[None]:
    """For a backup: every object that the records name from now on stays until the block ends."""
    lease_id, over = secrets.token_hex(8), threading.Event()

    def renew() -> None:
        # A backup must work when the database's disk is full, and then nothing is deleted anyway.
        with suppress(Unavailable), ctx.db.write(_SCOPE) as tx:
            backup_leases.put(tx, lease_id, ctx.now() + _LEASE)

    def keep_renewing() -> None:
        while not over.wait(_LEASE.total_seconds() / 5):
            renew()

    renew()
    renewing = threading.Thread(target=keep_renewing, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        over.set()
        renewing.join()
        with suppress(Unavailable), ctx.db.write(_SCOPE) as tx:
            backup_leases.remove(tx, lease_id, ctx.now())


def _backup_in_progress(ctx: Context) -> bool:
    with ctx.db.read() as tx:
        return backup_leases.any_held(tx, ctx.now())


def _some_blobs(ctx: Context, tenant_id: str) -> list[str]:
    with ctx.db.read() as tx:
        return unused_blobs.some(tx, tenant_id, BATCH)
