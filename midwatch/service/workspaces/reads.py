"""Reading a workspace."""

from collections.abc import Iterator
from itertools import islice

from midwatch.model.access import Caller, Right
from midwatch.model.files import paths
from midwatch.model.files.entry import Entry
from midwatch.model.files.transfer import Item, encode
from midwatch.model.files.tree import Node, check_file, find, is_folder, preload, walk
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.files.types import FileInfo, WorkspaceInfo, file_info
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.units import format_time
from midwatch.records import versions
from midwatch.records.database import Transaction
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.workspaces.views import View, open_store, view
from midwatch.storage.markers import workspace_id

_PRELOAD_THRESHOLD = 200


def workspaces(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None = None, limit: int = PAGE_SIZE
) -> Page[WorkspaceInfo]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        names = versions.workspaces(tx, tenant.id, after or "", limit + 1)
        found = [_workspace(ctx, tx, tenant.id, name) for name in names]
    return page_of(found, limit, lambda workspace: workspace["name"])


def workspace(ctx: Context, caller: Caller, tenant_name: str, name: str) -> WorkspaceInfo:
    """Workspaces are created implicitly: one that nobody has written to is empty."""
    tenant_id = open_store(ctx, caller, tenant_name, name).tenant_id
    with ctx.db.read() as tx:
        return _workspace(ctx, tx, tenant_id, name)


def folder(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    path: str = "",
    *,
    version: int | None = None,
    run: str | None = None,
    after: str | None = None,
    limit: int = PAGE_SIZE,
) -> Page[FileInfo]:
    """What one folder holds, by name. For a file or a link, just that."""
    opened = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    node = opened.node(target := paths.from_text(path))
    if not is_folder(node):
        return {"items": [describe(target, node)], "next": None}
    start = paths.from_text(after or "")
    inside = ((paths.join(target, name), n) for name, n in opened.store.trees.read(node).items())
    found = islice((describe(*item) for item in inside if item[0] > start), limit + 1)
    return page_of(list(found), limit, lambda file: file["path"])


def read(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    path: str,
    *,
    version: int | None = None,
    run: str | None = None,
) -> tuple[FileInfo, Iterator[bytes]]:
    """One file's metadata, and an iterator that fetches its content lazily."""
    opened = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    node = opened.node(target := paths.from_text(path))
    check_file(node.entry(target))
    return describe(target, node), opened.store.reader.content(node)


def manifest(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    path: str = "",
    *,
    version: int | None = None,
    run: str | None = None,
) -> Iterator[memoryview]:
    """A transfer of everything at or below a path, without content.

    For a run, `before` is the path with only those of the run's changes that were committed.
    """
    opened = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    trees, node = opened.store.trees, opened.node(target := paths.from_text(path))

    def entries(top: Node) -> Iterator[Entry]:
        found = walk(trees, top, target) if is_folder(top) else [(target, top)]
        return (node.entry(path) for path, node in found)

    committed = opened.committed and find(trees, opened.committed, target)
    before = {entry.path: entry for entry in entries(committed)} if committed else {}
    existing = (Item(entry, before.pop(entry.path, None)) for entry in entries(node))

    def items() -> Iterator[Item]:
        yield from existing
        yield from (Item(None, entry) for entry in before.values())

    return encode(((item, ()) for item in items()), opened.version)


def download(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    wanted: list[str],
    *,
    version: int | None = None,
    run: str | None = None,
) -> Iterator[memoryview]:
    """A transfer of these paths, with their content."""
    opened = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    files = opened.store.reader.files(_nodes(opened, wanted))
    return encode(((Item(entry), content) for entry, content in files), opened.version)


def describe(path: bytes, node: Node) -> FileInfo:
    return {**file_info(node.entry(path)), "size": node.size}


def _nodes(opened: View, wanted: list[str]) -> list[tuple[bytes, Node]]:
    if len(wanted) > _PRELOAD_THRESHOLD:
        preload(opened.store.trees, opened.root)
    tree = TreeEditor(opened.store.trees, opened.root)
    return [(path, tree.get(path) or opened.node(path)) for path in map(paths.from_text, wanted)]


def _workspace(ctx: Context, tx: Transaction, tenant_id: str, name: str) -> WorkspaceInfo:
    head = versions.head(tx, tenant_id, name)
    return {
        "name": name,
        "id": workspace_id(ctx.keyring.of(tenant_id), name),
        "version": head.number if head else None,
        "files": head.root.files if head else 0,
        "size": head.root.size if head else 0,
        "time": format_time(head.time) if head else None,
    }
