"""Frees the chunks that no tree needs, by mark and sweep.

A sweep takes no lock. It marks a pack for deletion in a transaction that checks that every tree has
been scanned, and a writer checks in its own transaction that the chunks it reused still exist. Each
step leaves the store consistent, and the next sweep finishes an interrupted one.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime

from midwatch.model.errors import Conflict, Damaged, Unavailable
from midwatch.model.files.tree import Node
from midwatch.records import environments, packs, snapshots, versions
from midwatch.records.database import Transaction
from midwatch.service.batches import batches, paced_write
from midwatch.service.context import Context
from midwatch.service.workspaces.commit import markers
from midwatch.service.workspaces.deletion import delete_unused
from midwatch.service.workspaces.store import MAX_WRITE_TIME, Store
from midwatch.storage.packs import ChunkLocation, written_at
from midwatch.storage.reader import BATCH_SIZE
from midwatch.storage.tree_walker import TreeWalker

_MAX_TRIES = 50
_MAX_WASTE = 0.05
_PACKS_PER_TRANSACTION = 50


class RepackFailed(Unavailable):
    """The wholly unused packs are deleted, but a new pack could not be written."""


def sweep(ctx: Context, tenant_id: str) -> None:
    with ctx.db.read() as tx:
        names = versions.workspaces(tx, tenant_id)
        oldest = {name: versions.oldest_number(tx, tenant_id, name) for name in names}
    for name, number in oldest.items():
        markers(ctx, tenant_id).delete_before(name, number)
    while not _Sweep(ctx, tenant_id).run():
        pass


def roots(tx: Transaction, tenant_id: str) -> set[Node]:
    """Every tree that must stay readable."""
    return {
        root for kind in (versions, snapshots, environments) for root in kind.roots(tx, tenant_id)
    }


class _Sweep:
    def __init__(self, ctx: Context, tenant_id: str) -> None:
        self._ctx = ctx
        self._tenant_id = tenant_id
        self._store = Store(ctx, tenant_id)
        self._roots: set[Node] = set()
        self._scanned_at: datetime | None = None
        self._heads: dict[str, int] = {}
        self._walker = TreeWalker(self._store.reader)
        self._needed: set[bytes] = set()

    def run(self) -> bool:
        """Return False if a prune removed a tree meanwhile. The caller must then retry."""
        self._delete_abandoned()
        try:
            wasteful = self._wasteful_packs()
            # These go first, since that takes no new pack, for which the disk may have no room.
            self._delete([pack_id for pack_id, kept in wasteful.items() if not kept])
            self._repack({pack_id: kept for pack_id, kept in wasteful.items() if kept})
        except Damaged:
            with self._ctx.db.read() as tx:
                if self._roots <= roots(tx, self._tenant_id):
                    raise
            return False
        return True

    def mark_for_deletion(self, wasteful: Sequence[str]) -> None:
        for _ in range(_MAX_TRIES):
            self._scan_trees()
            with paced_write(self._ctx, self._tenant_id) as tx:
                if not self._unscanned(tx):
                    for pack_id in wasteful:
                        if self._is_redundant(tx, pack_id):
                            packs.mark_for_deletion(tx, self._tenant_id, pack_id)
                    return
        raise Conflict("The files change too fast to free space just now; prune again later.")

    def _delete_abandoned(self) -> None:
        """Delete the packs that a crashed writer never recorded."""
        abandoned = self._ctx.now() - 2 * MAX_WRITE_TIME
        old = {id_ for id_ in self._store.packs.sizes() if written_at(id_) < abandoned}
        with self._ctx.db.read() as tx:
            old -= packs.sizes(tx, self._tenant_id).keys()
            old -= packs.sizes(tx, self._tenant_id, marked=True).keys()
        for pack_id in old:
            self._store.packs.delete(pack_id)

    def _wasteful_packs(self) -> dict[str, set[bytes]]:
        """The packs that are partly or wholly unused, each with the chunks to keep."""
        with self._ctx.db.read() as tx:
            sizes = packs.sizes(tx, self._tenant_id)
        self._scan_trees()
        wasteful, placed = {}, set[bytes]()
        for pack_id in sizes:
            with self._ctx.db.read() as tx:
                rows = packs.locations(tx, self._tenant_id, pack_id)
            locations = [ChunkLocation(*row) for row in rows]
            kept = [s for s in locations if s.chunk in self._needed and s.chunk not in placed]
            placed.update(location.chunk for location in kept)
            if _length(kept) < _length(locations) * (1 - _MAX_WASTE):
                wasteful[pack_id] = {location.chunk for location in kept}
        return wasteful

    def _repack(self, wasteful: dict[str, set[bytes]]) -> None:
        """Replace a few packs at a time, so that this needs room for only one more."""
        replaced, batch = [], dict[bytes, bytes]()
        for number, (pack_id, kept) in enumerate(wasteful.items(), 1):
            replaced.append(pack_id)
            batch |= self._store.reader.fetch(kept)
            if sum(map(len, batch.values())) >= BATCH_SIZE or number == len(wasteful):
                self._write(batch)
                self._delete(replaced)
                replaced, batch = [], {}

    def _delete(self, pack_ids: Sequence[str]) -> None:
        for some in batches(pack_ids, _PACKS_PER_TRANSACTION):
            self.mark_for_deletion(some)
            delete_unused(self._ctx, self._tenant_id)

    def _scan_trees(self) -> None:
        now = self._ctx.now()
        with self._ctx.db.read() as tx:
            fresh = self._unscanned(tx)
            self._scanned_at, self._heads = now, versions.head_numbers(tx, self._tenant_id)
        self._roots |= fresh
        for _, node in self._walker.nodes(fresh):
            self._needed.update(node.chunks)

    def _unscanned(self, tx: Transaction) -> set[Node]:
        """After the first scan this reads only recent rows, as it may hold the write lock."""
        if self._scanned_at is None:
            return roots(tx, self._tenant_id)
        recent = versions.roots_after(tx, self._tenant_id, self._heads)
        recent |= snapshots.roots(tx, self._tenant_id, self._scanned_at)
        return (recent | environments.roots(tx, self._tenant_id)) - self._roots

    def _is_redundant(self, tx: Transaction, pack_id: str) -> bool:
        """Whether every needed chunk of this pack is also in another pack."""
        held = {loc[0] for loc in packs.locations(tx, self._tenant_id, pack_id)} & self._needed
        return held == {loc[0] for other, loc in packs.locate(tx, held) if other != pack_id}

    def _write(self, batch: dict[bytes, bytes]) -> None:
        try:
            pack = self._store.packs.write(batch)
        except Unavailable as error:
            raise RepackFailed(str(error)) from None
        with self._ctx.db.write(self._tenant_id) as tx:
            packs.add(tx, self._tenant_id, pack.id, pack.size, pack.locations)


def _length(locations: Iterable[ChunkLocation]) -> int:
    return sum(location.length for location in locations)
