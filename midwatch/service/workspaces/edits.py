"""A person's changes to a workspace: a push, an upload, a restore."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.ignore import is_reserved
from midwatch.model.files.merge import describe_conflicts, only_removes
from midwatch.model.files.transfer import Item, Items
from midwatch.model.files.tree import (
    Change,
    Node,
    diff,
    find,
    invalid_reason,
    is_folder,
    same_content,
)
from midwatch.model.files.twins import twin_warnings
from midwatch.model.files.types import Pushed
from midwatch.records import tenants
from midwatch.records.database import Transaction
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.workspaces.commit import Author, HeadUpdate, advance
from midwatch.service.workspaces.store import Store
from midwatch.service.workspaces.views import numbered, open_store, view


def push(ctx: Context, caller: Caller, tenant_name: str, workspace: str, items: Items) -> Pushed:
    """Commit all of these changes or none. A file whose hash is its `before`'s needs no content."""
    with _open_within_limit(ctx, caller, tenant_name, workspace) as store:
        changes: dict[bytes, Change] = {}
        for item, content in items:
            change = _received(store, item, content)
            if changes.setdefault(change.path, change) is not change:
                raise Invalid(f"{paths.to_text(change.path)} was sent twice; send each path once.")
            paths.check_count(len(changes) // 2)  # One push may replace a whole workspace.
        if only_removes(changes.values()):
            store.quota.limit = None
        return _commit(
            store, workspace, Author(caller.actor, "push"), lambda _: [*changes.values()]
        )


def upload(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    path: str,
    content: Iterable[bytes],
) -> Pushed:
    """Write one file, in place of whatever file has that name now."""
    return upload_all(ctx, caller, tenant_name, workspace, [(path, content)])


def upload_all(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    files: Sequence[tuple[str, Iterable[bytes]]],
) -> Pushed:
    """Like `upload`, for several files in one version: all of them or none."""
    with _open_within_limit(ctx, caller, tenant_name, workspace) as store:
        fresh, nodes = Node(Kind.FILE, 0o644, int(ctx.now().timestamp() * 1e9)), {}
        for path, content in files:
            target = _checked(Entry(paths.from_text(path), Kind.FILE, 0, 0)).path
            if target in nodes:
                raise Invalid(f"{paths.to_text(target)} was sent twice; send each path once.")
            nodes[target] = store.write_file(target, fresh, content)

        def change(head: Node, target: bytes, node: Node) -> Change:
            before = find(store.trees, head, target)
            if is_folder(before):
                raise Invalid(f"{paths.to_text(target)} is a folder; give the file another name.")
            mode = before.mode if before and before.kind is Kind.FILE else node.mode
            return Change(target, before, replace(node, mode=mode))

        author = Author(caller.actor, "push")
        return _commit(store, workspace, author, lambda h: [change(h, *n) for n in nodes.items()])


def restore(
    ctx: Context, caller: Caller, tenant_name: str, workspace: str, version: int, path: str = ""
) -> Pushed:
    """Make a new version in which a file, a folder or everything is as it was in an older one."""
    with open_store(ctx, caller, tenant_name, workspace, Right.WORK) as store:
        old = view(store, workspace, version).node(target := paths.from_text(path))

        def changes(head: Node) -> list[Change]:
            now = find(store.trees, head, target)
            itself = [Change(target, now, old)] if target else []
            return [*itself, *diff(store.trees, now, old, target)]

        def not_pruned(tx: Transaction) -> None:
            numbered(tx, store.tenant_id, workspace, version)

        return _commit(store, workspace, Author(caller.actor, "restore"), changes, not_pruned)


def pushed(store: Store, update: HeadUpdate) -> Pushed:
    counts, conflicts = update.merged.changes.counts, describe_conflicts(update.merged.conflicts)
    return {
        "version": update.head.number if update.head else None,
        "added": counts["added"],
        "changed": counts["changed"],
        "deleted": counts["deleted"],
        "stored_bytes": store.writer.size,
        "conflicts": list(conflicts),
        "warnings": list(conflicts.values()),
    }


def _open_within_limit(ctx: Context, caller: Caller, tenant_name: str, workspace: str) -> Store:
    store = open_store(ctx, caller, tenant_name, workspace, Right.WORK)
    with ctx.db.read() as tx:
        tier = tenants.get(tx, store.tenant_id).tier
    store.quota.limit = tiers.tier_named(ctx, tier).storage
    return store


def _received(store: Store, item: Item, content: Iterable[bytes]) -> Change:
    if (entry := item.after or item.before) is None:
        raise Invalid("A change names no path; give `before`, `after` or both.")
    before, after = (Node.of(_checked(e)) if e else None for e in (item.before, item.after))
    if after and after.kind is Kind.FILE and not same_content(before, after):
        paths.check_size(entry.path, entry.size)
        after = store.write_file(entry.path, after, content)
    return Change(entry.path, before, after)


def _checked(entry: Entry) -> Entry:
    if reason := invalid_reason(entry) or (
        is_reserved(entry.path) and "reserved for a folder's sync state"
    ):
        name = paths.to_text(entry.path[:200])
        raise Invalid(f"The path {name!r} is {reason}; rename it or leave it out.")
    return entry


def _commit(
    store: Store,
    workspace: str,
    author: Author,
    changes: Callable[[Node], list[Change]],
    check: Callable[[Transaction], None] | None = None,
) -> Pushed:
    twins: list[str] = []

    def checked_changes(head: Node) -> list[Change]:
        found = changes(head)
        twins[:] = twin_warnings(store.trees, head, found)
        return found

    def finish(tx: Transaction, update: HeadUpdate) -> Pushed:
        if check:
            check(tx)
        result = pushed(store, update)
        result["warnings"] += twins
        return result

    return advance(store, workspace, author, checked_changes, finish)
