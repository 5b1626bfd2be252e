"""Moving a workspace's head. The order is: packs, the head by compare-and-swap, the marker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from midwatch.model.errors import Damaged, NotFound, Unavailable
from midwatch.model.files import paths
from midwatch.model.files.merge import Merged, merge
from midwatch.model.files.tree import EMPTY, Change, Node, preload
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.files.version import Version
from midwatch.records import versions
from midwatch.records.database import Transaction
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.workspaces.store import Store
from midwatch.storage.markers import Markers

T = TypeVar("T")

_WORTH_PRELOADING = 200


@dataclass(frozen=True)
class Author:
    actor: str
    action: str
    run_id: str | None = None
    audited: bool = True


@dataclass(frozen=True)
class HeadUpdate:
    head: Version | None  # Afterwards. It is a new one if the merge changed anything.
    merged: Merged


class _Moved(Exception):
    """Somebody else's version came first."""


def advance(
    store: Store,
    workspace: str,
    author: Author,
    changes: Callable[[Node], list[Change]],
    finish: Callable[[Transaction, HeadUpdate], T],
) -> T:
    """Merge `changes(head)` into the head, and call `finish` in the transaction that moves it."""
    while True:
        old = head(store, workspace)
        try:
            step = _merge(store, workspace, author, old, changes(old.root if old else EMPTY))
            with store.recording() as tx:
                if versions.head(tx, store.tenant_id, workspace) != old:
                    raise _Moved
                if step.head and step.head != old:
                    versions.insert(tx, step.head)
                    if author.audited:
                        _audit(store.ctx, tx, step.head, step.merged)
                result = finish(tx, step)
        except _Moved:
            continue
        except Damaged:
            if head(store, workspace) == old:
                raise
            continue  # That version was replaced, and pruned, while it was read.
        if step.head and step.head != old:
            with suppress(Unavailable):  # It is committed; `repair_markers` tries again.
                _mark(store.ctx, step.head)
        return result


def head(store: Store, workspace: str) -> Version | None:
    with store.ctx.db.read() as tx:
        return versions.head(tx, store.tenant_id, workspace)


def repair_markers(ctx: Context) -> None:
    """Write the markers that a crash or an outage left out."""
    with ctx.db.read() as tx:
        unmarked = versions.where(tx, marked=False)
    for version in unmarked:
        with suppress(NotFound):  # Its tenant was removed just now.
            _mark(ctx, version)


def markers(ctx: Context, tenant_id: str) -> Markers:
    return Markers(ctx.bucket, ctx.keyring.of(tenant_id), tenant_id)


def _merge(
    store: Store, workspace: str, author: Author, old: Version | None, changes: list[Change]
) -> HeadUpdate:
    def label(node: Node) -> str:
        with store.ctx.db.read() as tx:
            made = versions.newest(
                tx, tenant_id=store.tenant_id, workspace=workspace, number=node.version
            )
        return (made and made.run_id) or f"v{node.version}"

    if not changes:
        return HeadUpdate(old, Merged())
    base, number = (old.root, old.number + 1) if old else (EMPTY, 1)
    if len(changes) > _WORTH_PRELOADING:
        preload(store.trees, base)
    draft = TreeEditor(store.trees, base, number)
    merged = merge(draft, changes, author.run_id or label)
    if not merged.tally.any:
        return HeadUpdate(old, merged)
    root, counts = draft.save(), merged.tally.counts
    # A run's count was checked while it could still fail for it.
    if not author.run_id and root.files + root.folders > base.files + base.folders:
        paths.check_count(root.files + root.folders)
    new = Version(
        tenant_id=store.tenant_id,
        workspace=workspace,
        number=number,
        root=root,
        time=store.ctx.now(),
        actor=author.actor,
        action=author.action,
        run_id=author.run_id,
        added=counts["added"],
        changed=counts["changed"],
        deleted=counts["deleted"],
        paths=merged.tally.sample(),
    )
    return HeadUpdate(new, merged)


def _audit(ctx: Context, tx: Transaction, version: Version, merged: Merged) -> None:
    detail = {
        "workspace": version.workspace,
        "version": version.number,
        "action": version.action,
        "added": version.added,
        "changed": version.changed,
        "deleted": version.deleted,
        "conflicts": len(merged.conflicts),
        "paths": [f"{verb} {paths.to_text(path[:200])}" for verb, path in merged.tally.first],
    }
    audit_log.record(
        ctx, tx, version.tenant_id, version.actor, "files.committed", detail, version.run_id
    )


def _mark(ctx: Context, version: Version) -> None:
    markers(ctx, version.tenant_id).put(version)
    with ctx.db.write(version.tenant_id) as tx:
        versions.mark(tx, version)
