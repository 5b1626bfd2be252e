"""Deletes old versions, and frees the chunks that only they needed, by mark and sweep.

Prune takes no lock. It marks a pack for deletion in a transaction that checks that every tree has
been scanned, and a writer checks in its own transaction that the chunks it reused still exist. Each
step leaves the store consistent, and the next prune finishes an interrupted one.
"""

from collections.abc import Iterable
from datetime import timedelta

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict, Damaged
from midwatch.model.files.tree import Node
from midwatch.model.files.types import Pruned
from midwatch.model.names import check_name
from midwatch.model.units import format_duration
from midwatch.records import packs, snapshots, versions
from midwatch.records.database import Transaction
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.workspaces.commit import markers
from midwatch.service.workspaces.store import MAX_WRITE_TIME, Store
from midwatch.storage.packs import ChunkLocation, written_at
from midwatch.storage.reader import BATCH_SIZE
from midwatch.storage.tree_walker import TreeWalker

_MAX_TRIES = 50
_MAX_WASTE = 0.05


def prune(
    ctx: Context, caller: Caller, tenant_name: str, workspace: str | None, keep: timedelta
) -> Pruned:
    """Remove the versions that were replaced, and the files of runs that ended, `keep` ago."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    with ctx.db.write(tenant.id) as tx:
        before = packs.stored_bytes(tx, tenant.id)
        names = versions.workspaces(tx, tenant.id)
        chosen = names if workspace is None else [check_name("workspace", workspace)]
        cutoff = ctx.now() - keep
        snapshots.remove_finished_before(tx, tenant.id, workspace, cutoff)
        removed = sum(versions.remove_older(tx, tenant.id, name, cutoff) for name in chosen)
        oldest = {name: versions.oldest_number(tx, tenant.id, name) for name in names}
        detail = {"workspace": workspace, "keep": format_duration(keep), "versions": removed}
        audit_log.record(ctx, tx, tenant.id, caller.actor, "files.pruned", detail)
    for name, number in oldest.items():
        markers(ctx, tenant.id).delete_before(name, number)
    while not _Sweep(ctx, tenant.id).run():
        pass
    with ctx.db.read() as tx:
        after = packs.stored_bytes(tx, tenant.id)
    return {"versions": removed, "freed_bytes": max(0, before - after), "stored_bytes": after}


def roots(tx: Transaction, tenant_id: str) -> set[Node]:
    """Every tree that must stay readable."""
    return versions.roots(tx, tenant_id) | snapshots.roots(tx, tenant_id)


class _Sweep:
    def __init__(self, ctx: Context, tenant_id: str) -> None:
        self._ctx = ctx
        self._tenant_id = tenant_id
        self._store = Store(ctx, tenant_id)
        self._roots: set[Node] = set()
        self._walker = TreeWalker(self._store.reader)
        self._needed: set[bytes] = set()

    def run(self) -> bool:
        """Return False if another prune removed a tree meanwhile. The caller must then retry."""
        try:
            self.mark_for_deletion(self.repack())
        except Damaged:
            with self._ctx.db.read() as tx:
                if self._roots <= roots(tx, self._tenant_id):
                    raise
            return False
        self.delete()
        return True

    def repack(self) -> list[str]:
        """Copy the needed chunks out of the packs that are partly unused, and return their ids."""
        with self._ctx.db.read() as tx:
            sizes = packs.sizes(tx, self._tenant_id)
        self._scan_trees()
        wasteful, placed, batch = [], set[bytes](), dict[bytes, bytes]()
        for pack_id in sizes:
            with self._ctx.db.read() as tx:
                rows = packs.locations(tx, self._tenant_id, pack_id)
            locations = [ChunkLocation(*row) for row in rows]
            kept = [s for s in locations if s.chunk in self._needed and s.chunk not in placed]
            placed.update(location.chunk for location in kept)
            if _length(kept) >= _length(locations) * (1 - _MAX_WASTE):
                continue
            wasteful.append(pack_id)
            batch |= self._store.reader.fetch({location.chunk for location in kept})
            if sum(map(len, batch.values())) >= BATCH_SIZE:
                self._write(batch)
        self._write(batch)
        return wasteful

    def mark_for_deletion(self, wasteful: list[str]) -> None:
        for _ in range(_MAX_TRIES):
            self._scan_trees()
            with self._ctx.db.write(self._tenant_id) as tx:
                if roots(tx, self._tenant_id) <= self._roots:
                    for pack_id in wasteful:
                        if self._is_redundant(tx, pack_id):
                            packs.mark_for_deletion(tx, self._tenant_id, pack_id)
                    return
        raise Conflict("The files change too fast to free space just now; prune again later.")

    def delete(self) -> None:
        """Delete the packs marked for deletion, and those that a crashed writer never recorded."""
        abandoned = self._ctx.now() - 2 * MAX_WRITE_TIME
        old = [id_ for id_ in self._store.packs.sizes() if written_at(id_) < abandoned]
        with self._ctx.db.read() as tx:
            live = packs.sizes(tx, self._tenant_id)
            to_delete = packs.sizes(tx, self._tenant_id, doomed=True)
        for pack_id in {*to_delete, *old} - live.keys():
            self._store.packs.delete(pack_id)
            with self._ctx.db.write(self._tenant_id) as tx:
                packs.remove(tx, self._tenant_id, pack_id)

    def _scan_trees(self) -> None:
        with self._ctx.db.read() as tx:
            fresh = roots(tx, self._tenant_id) - self._roots
        self._roots |= fresh
        for _, node in self._walker.nodes(fresh):
            self._needed.update(node.chunks)

    def _is_redundant(self, tx: Transaction, pack_id: str) -> bool:
        """Whether every needed chunk of this pack is also in another pack."""
        held = {loc[0] for loc in packs.locations(tx, self._tenant_id, pack_id)} & self._needed
        return held == {loc[0] for other, loc in packs.locate(tx, held) if other != pack_id}

    def _write(self, batch: dict[bytes, bytes]) -> None:
        if batch:
            pack = self._store.packs.write(batch)
            with self._ctx.db.write(self._tenant_id) as tx:
                packs.add(tx, self._tenant_id, pack.id, pack.size, pack.locations)
            batch.clear()


def _length(locations: Iterable[ChunkLocation]) -> int:
    return sum(location.length for location in locations)
