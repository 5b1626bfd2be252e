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

_WORTH_PRELOADING = 200


def workspaces(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None = None, limit: int = PAGE_SIZE
) -> Page[WorkspaceInfo]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        names = versions.workspaces(tx, tenant.id, after or "", limit + 1)
        found = [_workspace(ctx, tx, tenant.id, name) for name in names]
    return page_of(found, limit, lambda workspace: workspace["name"])


def workspace(ctx: Context, caller: Caller, tenant_name: str, name: str) -> WorkspaceInfo:
    """A workspace needs no making: one that nobody has written to is empty."""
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
    seen = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    node = seen.node(place := paths.from_text(path))
    if not is_folder(node):
        return {"items": [describe(place, node)], "next": None}
    start = paths.from_text(after or "")
    inside = ((paths.join(place, name), n) for name, n in seen.store.trees.read(node).items())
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
    """One file, and its content as it is needed."""
    seen = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    node = seen.node(place := paths.from_text(path))
    check_file(node.entry(place))
    return describe(place, node), seen.store.reader.content(node)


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
    seen = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    trees, node = seen.store.trees, seen.node(place := paths.from_text(path))

    def entries(top: Node) -> Iterator[Entry]:
        found = walk(trees, top, place) if is_folder(top) else [(place, top)]
        return (node.entry(path) for path, node in found)

    landed = seen.committed and find(trees, seen.committed, place)
    before = {entry.path: entry for entry in entries(landed)} if landed else {}
    there = (Item(entry, before.pop(entry.path, None)) for entry in entries(node))

    def items() -> Iterator[Item]:
        yield from there
        yield from (Item(None, entry) for entry in before.values())

    return encode(((item, ()) for item in items()), seen.version)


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
    seen = view(open_store(ctx, caller, tenant_name, workspace), workspace, version, run)
    files = seen.store.reader.files(_nodes(seen, wanted))
    return encode(((Item(entry), content) for entry, content in files), seen.version)


def describe(path: bytes, node: Node) -> FileInfo:
    return {**file_info(node.entry(path)), "size": node.size}


def _nodes(seen: View, wanted: list[str]) -> list[tuple[bytes, Node]]:
    if len(wanted) > _WORTH_PRELOADING:
        preload(seen.store.trees, seen.root)
    tree = TreeEditor(seen.store.trees, seen.root)
    return [(path, tree.get(path) or seen.node(path)) for path in map(paths.from_text, wanted)]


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
