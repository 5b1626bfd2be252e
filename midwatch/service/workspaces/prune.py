"""Forgetting old versions, and freeing what only they needed.

Nothing is locked meanwhile. A pack is given up in a transaction that sees no tree which has not
been marked, and a writer checks in its own that what it reused is still there. Each step leaves
the store sound, and the next prune finishes what a killed one began.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

import sqlalchemy as sa

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict, Damaged
from midwatch.model.files.tree import Node
from midwatch.model.files.types import Pruned
from midwatch.model.names import check_name
from midwatch.model.runs.run import OPEN
from midwatch.model.units import format_duration
from midwatch.records import packs, snapshots, versions
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.workspaces.commit import markers
from midwatch.service.workspaces.store import LONGEST_WRITE, Store
from midwatch.storage.packs import ChunkLocation, written_at
from midwatch.storage.reader import BATCH_SIZE
from midwatch.storage.survey import Survey

_TRIES = 50
_WASTE_WORTH_A_COPY = 0.05


def prune(
    ctx: Context, caller: Caller, tenant_name: str, workspace: str | None, keep: timedelta
) -> Pruned:
    """Remove the versions that were replaced, and the files of runs that ended, `keep` ago."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    with ctx.db.write(tenant.id) as tx:
        before = packs.stored_bytes(tx, tenant.id)
        names = versions.workspaces(tx, tenant.id)
        chosen = names if workspace is None else [check_name("workspace", workspace)]
        removed = _forget(tx, tenant.id, workspace, chosen, ctx.now() - keep)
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


def _forget(
    tx: Transaction, tenant_id: str, only: str | None, names: list[str], cutoff: datetime
) -> int:
    ours = sa.and_(runs.c.tenant_id == tenant_id, runs.c.workspace == only if only else sa.true())
    over = sa.select(runs.c.id).where(ours, runs.c.status.not_in(OPEN), runs.c.finished_at < cutoff)
    snapshots.remove(tx, snapshots.snapshots.c.run_id.in_(over))
    removed = 0
    for name in names:
        # A run that waits to start from a version of its own still needs that version.
        awaited = sa.select(sa.func.min(runs.c.base_version)).where(
            ours, runs.c.workspace == name, runs.c.status.in_(OPEN)
        )
        removed += versions.remove_older(tx, tenant_id, name, cutoff, tx.scalar(awaited))
    return removed


class _Sweep:
    def __init__(self, ctx: Context, tenant_id: str) -> None:
        self._ctx = ctx
        self._tenant_id = tenant_id
        self._store = Store(ctx, tenant_id)
        self._roots: set[Node] = set()
        self._survey = Survey(self._store.reader)
        self._needed: set[bytes] = set()

    def run(self) -> bool:
        """False if another prune took a tree from under this one, which must then start again."""
        try:
            self.doom(self.repack())
        except Damaged:
            with self._ctx.db.read() as tx:
                if self._roots <= roots(tx, self._tenant_id):
                    raise
            return False
        self.delete()
        return True

    def repack(self) -> list[str]:
        """Copy what is needed out of the packs that are partly waste, and name those packs."""
        with self._ctx.db.read() as tx:
            sizes = packs.sizes(tx, self._tenant_id)
        self._mark()
        wasteful, placed, batch = [], set[bytes](), dict[bytes, bytes]()
        for pack_id in sizes:
            with self._ctx.db.read() as tx:
                spans = [ChunkLocation(*span) for span in packs.spans(tx, self._tenant_id, pack_id)]
            kept = [s for s in spans if s.chunk in self._needed and s.chunk not in placed]
            placed.update(span.chunk for span in kept)
            if _length(kept) >= _length(spans) * (1 - _WASTE_WORTH_A_COPY):
                continue
            wasteful.append(pack_id)
            batch |= self._store.reader.fetch({span.chunk for span in kept})
            if sum(map(len, batch.values())) >= BATCH_SIZE:
                self._write(batch)
        self._write(batch)
        return wasteful

    def doom(self, wasteful: list[str]) -> None:
        for _ in range(_TRIES):
            self._mark()
            with self._ctx.db.write(self._tenant_id) as tx:
                if roots(tx, self._tenant_id) <= self._roots:
                    for pack_id in wasteful:
                        if self._is_spare(tx, pack_id):
                            packs.doom(tx, self._tenant_id, pack_id)
                    return
        raise Conflict("The files change too fast to free space just now; prune again later.")

    def delete(self) -> None:
        """The doomed packs, and those that a writer uploaded and did not live to record."""
        abandoned = self._ctx.now() - 2 * LONGEST_WRITE
        old = [id_ for id_ in self._store.packs.sizes() if written_at(id_) < abandoned]
        with self._ctx.db.read() as tx:
            live = packs.sizes(tx, self._tenant_id)
            doomed = packs.sizes(tx, self._tenant_id, doomed=True)
        for pack_id in {*doomed, *old} - live.keys():
            self._store.packs.delete(pack_id)
            with self._ctx.db.write(self._tenant_id) as tx:
                packs.remove(tx, self._tenant_id, pack_id)

    def _mark(self) -> None:
        with self._ctx.db.read() as tx:
            fresh = roots(tx, self._tenant_id) - self._roots
        self._roots |= fresh
        for _, node in self._survey.nodes(fresh):
            self._needed.update(node.chunks)

    def _is_spare(self, tx: Transaction, pack_id: str) -> bool:
        """Whether all that is needed of this pack is in another too."""
        held = {span[0] for span in packs.spans(tx, self._tenant_id, pack_id)} & self._needed
        return held == {span[0] for other, span in packs.places(tx, held) if other != pack_id}

    def _write(self, batch: dict[bytes, bytes]) -> None:
        if batch:
            pack = self._store.packs.write(batch)
            with self._ctx.db.write(self._tenant_id) as tx:
                packs.add(tx, self._tenant_id, pack.id, pack.size, pack.spans)
            batch.clear()


def _length(spans: Iterable[ChunkLocation]) -> int:
    return sum(span.length for span in spans)
