"""Verifies stored files by reading them all back."""

from contextlib import suppress
from typing import Any

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Damaged, NotFound
from midwatch.model.files import paths
from midwatch.model.files.tree import Node
from midwatch.model.files.types import Verified
from midwatch.model.files.version import Version
from midwatch.model.names import check_name
from midwatch.model.units import pluralize
from midwatch.records import environments, packs, snapshots, versions
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.workspaces.commit import markers
from midwatch.service.workspaces.store import Store
from midwatch.service.workspaces.sweep import roots
from midwatch.storage.packs import ChunkLocation
from midwatch.storage.tree_walker import TreeWalker

_MAX_PROBLEMS = 200


def verify(
    ctx: Context, caller: Caller, tenant_name: str, workspace: str | None = None
) -> Verified:
    """Check all the tenant's packs, since workspaces share them, then each version's files."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    only: dict[str, Any] = (
        {} if workspace is None else {"workspace": check_name("workspace", workspace)}
    )
    check = _Check(Store(ctx, tenant.id))
    with ctx.db.read() as tx:
        found = versions.where(tx, tenant_id=tenant.id, **only)
        unmarked = versions.where(tx, tenant_id=tenant.id, marked=False)
        run_roots = snapshots.roots(tx, tenant.id, **only)
        installed = set() if only else environments.roots(tx, tenant.id)
    sizes = check.packs()
    for version in found:
        check.tree(version.root, f"version {version.number} of {version.workspace}")
        if version not in unmarked:
            check.marker(version)
    for root in run_roots:
        check.tree(root, "a run's files")
    for root in installed:
        check.tree(root, "a task's dependencies")
    problems = check.problems[:_MAX_PROBLEMS]
    if more := len(check.problems) - len(problems):
        problems.append(f"And {pluralize(more, 'more problem')}.")
    return {
        "ok": not problems,
        "versions": len(found),
        "packs": len(sizes),
        "bytes": sum(sizes.values()),
        "problems": problems,
    }


class _Check:
    """Confirms each problem against the database, since a concurrent prune may remove data."""

    def __init__(self, store: Store) -> None:
        self.problems: list[str] = []
        self._store = store
        self._db, self._tenant_id = store.ctx.db, store.tenant_id
        self._intact: set[bytes] = set()
        self._walker = TreeWalker(store.reader)

    def packs(self) -> dict[str, int]:
        done: dict[str, int] = {}
        sizes = self._sizes()
        while waiting := sizes.keys() - done.keys():
            for pack_id in waiting:
                done[pack_id] = sizes[pack_id]
                if (problem := self._pack(pack_id, sizes[pack_id])) and pack_id in self._sizes():
                    self.problems.append(problem)
            # If a prune has deleted packs, their needed chunks are in newer ones.
            if not (now := self._sizes()).keys() >= sizes.keys():
                sizes = now
        return done

    def tree(self, root: Node, title: str) -> None:
        found = []
        try:
            for path, node in self._walker.nodes([root]):
                if not self._intact.issuperset(node.chunks):
                    name = paths.to_text(path) or "The top folder"
                    found.append(f"{name} in {title} is damaged.")
        except Damaged as error:
            found.append(f"Some folders in {title} cannot be read. {error}")
        if found:
            with self._db.read() as tx:
                if root in roots(tx, self._tenant_id):
                    self.problems += found

    def marker(self, version: Version) -> None:
        stored = markers(self._store.ctx, self._tenant_id)
        try:
            stored.get(stored.name(version.workspace, version.number))
        except (Damaged, NotFound) as error:
            with self._db.read() as tx:
                oldest = versions.oldest_number(tx, self._tenant_id, version.workspace)
            if version.number >= oldest:
                self.problems.append(str(error))

    def _pack(self, pack_id: str, size: int) -> str | None:
        with self._db.read() as tx:
            rows = packs.locations(tx, self._tenant_id, pack_id)
        locations = [ChunkLocation(*row) for row in rows]
        try:
            self._intact.update(chunk for chunk, _ in self._store.packs.read(pack_id, locations))
            if self._store.packs.index(pack_id, size).locations != locations:
                return f"The database's index of {self._store.packs.name(pack_id)} is wrong."
        except (Damaged, NotFound) as error:
            for location in locations if isinstance(error, Damaged) else ():
                with suppress(Damaged, NotFound):  # The rest of the pack may be intact.
                    self._intact.update(dict(self._store.packs.read(pack_id, [location])))
            return str(error)
        return None

    def _sizes(self) -> dict[str, int]:
        with self._db.read() as tx:
            return packs.sizes(tx, self._tenant_id)
