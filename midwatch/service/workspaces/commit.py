"""Committing a version: upload its packs, move the head by compare-and-swap, write its marker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from midwatch.model.errors import Damaged
from midwatch.model.files import paths
from midwatch.model.files.merge import MergeResult, merge
from midwatch.model.files.tree import EMPTY, Change, Node, preload
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.files.version import Version
from midwatch.records import versions
from midwatch.records.database import Transaction, after_commit
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated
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
    head: Version | None  # After the commit. It is a new version if the merge changed anything.
    merged: MergeResult


class Stale(Exception):
    """What was prepared outside the transaction is out of date, and has to be prepared again."""


@dataclass(frozen=True)
class PendingCommit:
    """A merge that is ready in its store's packs, but is not the head yet."""

    store: Store
    workspace: str
    author: Author
    old: Version | None
    update: HeadUpdate

    def record(self, tx: Transaction) -> None:
        """Move the head. Call it in `store.recording()`."""
        ctx, new = self.store.ctx, self.update.head
        if versions.head(tx, self.store.tenant_id, self.workspace) != self.old:
            raise Stale
        if new and new != self.old:
            versions.insert(tx, new)
            if self.author.audited:
                _audit(ctx, tx, new, self.update.merged)
            after_commit(tx, _write_marker, ctx, new.tenant_id, new.workspace, new.number)


def prepare(
    store: Store, workspace: str, author: Author, changes: Callable[[Node], list[Change]]
) -> PendingCommit:
    """Merge `changes(head)` into the head."""
    old = head(store, workspace)
    try:
        update = _merge(store, workspace, author, old, changes(old.root if old else EMPTY))
    except Damaged:
        if head(store, workspace) == old:
            raise
        raise Stale from None  # That version was replaced and pruned while it was read.
    return PendingCommit(store, workspace, author, old, update)


def advance(
    store: Store,
    workspace: str,
    author: Author,
    changes: Callable[[Node], list[Change]],
    finish: Callable[[Transaction, HeadUpdate], T],
) -> T:
    """Commit `changes(head)`, and call `finish` in the transaction that moves the head."""
    while True:
        with suppress(Stale):
            pending = prepare(store, workspace, author, changes)
            with store.recording() as tx:
                pending.record(tx)
                return finish(tx, pending.update)


def head(store: Store, workspace: str) -> Version | None:
    with store.ctx.db.read() as tx:
        return versions.head(tx, store.tenant_id, workspace)


def repair_markers(ctx: Context) -> None:
    """Write the markers that a crash or an outage left out."""
    with ctx.db.read() as tx:
        unmarked = versions.where(tx, marked=False)
    for version in unmarked:
        with isolated(tenant_id=version.tenant_id):
            _write_marker(ctx, version.tenant_id, version.workspace, version.number)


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
        return HeadUpdate(old, MergeResult())
    base, number = (old.root, old.number + 1) if old else (EMPTY, 1)
    if len(changes) > _WORTH_PRELOADING:
        preload(store.trees, base)
    editor = TreeEditor(store.trees, base, number)
    merged = merge(editor, changes, author.run_id or label)
    if not merged.changes.any:
        return HeadUpdate(old, merged)
    root, counts = editor.save(), merged.changes.counts
    # For a run, `sync_out` has already checked the count.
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
        paths=merged.changes.sample(),
    )
    return HeadUpdate(new, merged)


def _audit(ctx: Context, tx: Transaction, version: Version, merged: MergeResult) -> None:
    detail = {
        "workspace": version.workspace,
        "version": version.number,
        "action": version.action,
        "added": version.added,
        "changed": version.changed,
        "deleted": version.deleted,
        "conflicts": len(merged.conflicts),
        "paths": [f"{verb} {paths.to_text(path[:200])}" for verb, path in merged.changes.first],
    }
    audit_log.record(
        ctx, tx, version.tenant_id, version.actor, "files.committed", detail, version.run_id
    )


def _write_marker(ctx: Context, tenant_id: str, workspace: str, number: int) -> None:
    with ctx.db.read() as tx:
        version = versions.newest(tx, tenant_id=tenant_id, workspace=workspace, number=number)
    if version:  # It is missing if it was pruned, or its tenant removed, after the commit.
        markers(ctx, tenant_id).put(version)
        with ctx.db.write(tenant_id) as tx:
            versions.mark(tx, version)
