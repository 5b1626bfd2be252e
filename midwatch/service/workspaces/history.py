"""Who changed what in a workspace, and how two versions differ."""

import codecs
import heapq
from collections.abc import Iterator
from itertools import islice

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Invalid
from midwatch.model.files import paths, repository
from midwatch.model.files.entry import Kind
from midwatch.model.files.merge import ChangeCounts, verb
from midwatch.model.files.tree import (
    EMPTY,
    Change,
    Node,
    Trees,
    diff,
    find,
    is_folder,
    same_content_and_metadata,
)
from midwatch.model.files.types import FileChange, Patch, VersionInfo
from midwatch.model.files.version import Version
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.text.diffs import hunks
from midwatch.model.text.hidden_chars import utf16_text
from midwatch.model.units import MiB, format_time
from midwatch.records import runs, versions
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.workspaces.reads import describe
from midwatch.service.workspaces.store import Store
from midwatch.service.workspaces.views import MAX_VERSION, open_store, view

_MAX_PATCH_SIZE, _MAX_LINES = 8 * MiB, 200_000


def log(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    path: str = "",
    *,
    after: str | None = None,
    limit: int = PAGE_SIZE,
) -> Page[VersionInfo]:
    """Versions, newest first. With a path, those that changed it, and only what they did to it."""
    store = open_store(ctx, caller, tenant_name, workspace)
    if after is not None and not (after.isascii() and after.isdecimal() and len(after) < 10):
        raise Invalid("`after` is not a version's number; pass `next` of the page before.")
    last = MAX_VERSION if after is None else int(after) - 1
    if target := paths.from_text(path):
        found = list(islice(_versions_changing(store, workspace, target, last), limit + 1))
    else:
        found = [_info(version) for version in _up_to(store, workspace, last, limit + 1)]
    return page_of(found, limit, lambda version: str(version["version"]))


def changes(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    old: int | None,
    new: int | None,
    path: str = "",
    *,
    run: str | None = None,
    after: str | None = None,
    limit: int = PAGE_SIZE,
    git_last: bool = False,
) -> Page[FileChange]:
    """The files and links that differ, by path. See `_sides` for what is compared."""

    def order(each: bytes) -> tuple[bool, bytes]:
        return git_last and repository.root_of(each) is not None, each

    store = open_store(ctx, caller, tenant_name, workspace)
    found = _between(store.trees, *_sides(store, workspace, old, new, run), paths.from_text(path))
    start = order(paths.from_text(after or ""))
    later = (change for change in found if order(change.path) > start and verb(change))
    first = heapq.nsmallest(limit + 1, later, key=lambda change: order(change.path))
    return page_of([_change(change) for change in first], limit, lambda change: change["path"])


def patch(
    ctx: Context,
    caller: Caller,
    tenant_name: str,
    workspace: str,
    old: int | None,
    new: int | None,
    path: str,
    *,
    run: str | None = None,
) -> Patch:
    store, target = open_store(ctx, caller, tenant_name, workspace), paths.from_text(path)
    nodes = [find(store.trees, root, target) for root in _sides(store, workspace, old, new, run)]
    before, after = (_lines(store, node) for node in nodes)
    name = paths.to_text(target)
    if before is None or after is None:
        return {"path": name, "text": None}
    headers = (f"{side}/{name}" if n else "/dev/null" for side, n in zip("ab", nodes, strict=True))
    if lines := list(hunks(before, after, "\n")):
        lines[:0] = f"--- {next(headers)}\n", f"+++ {next(headers)}\n"
    no_newline = "\n\\ No newline at end of file\n"
    return {"path": name, "text": "".join(s if s.endswith("\n") else s + no_newline for s in lines)}


def version_before(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> int | None:
    """The head as it was before the run's first commit: 0 if empty, None if it committed none."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        made = versions.where(tx, run_id=runs.named(tx, tenant.id, run_id).id)
    return made[-1].number - 1 if made else None


def _sides(
    store: Store, workspace: str, old: int | None, new: int | None, run: str | None
) -> tuple[Node, Node]:
    """Two versions, where None is the head; or what a run was given and what it left."""
    after = view(store, workspace, new, run)
    if after.given and old is None:
        return after.given, after.root
    return view(store, workspace, old).root, after.root


def _between(trees: Trees, old: Node, new: Node, path: bytes) -> Iterator[Change]:
    before, after = find(trees, old, path), find(trees, new, path)
    if path and not same_content_and_metadata(before, after):
        yield Change(path, before, after)
    yield from diff(trees, before, after, path)


def _versions_changing(
    store: Store, workspace: str, path: bytes, last: int
) -> Iterator[VersionInfo]:
    """Each node names the version that last changed it, so the versions between are not read."""
    while found := _up_to(store, workspace, last, 2):
        version, earlier = found[0], found[1].root if found[1:] else EMPTY
        node = find(store.trees, version.root, path)
        last_changed = _nearest(store.trees, version.root, path).version
        # Check it: below a folder that a conflict renamed, nodes keep their old versions.
        then = _up_to(store, workspace, last_changed, 1) if last_changed < version.number else []
        if then and find(store.trees, then[0].root, path) == node:
            last = last_changed
            continue
        changed = ChangeCounts.of(_between(store.trees, earlier, version.root, path))
        if changed.any:
            yield {
                **_info(version),
                "added": changed.counts["added"],
                "changed": changed.counts["changed"],
                "deleted": changed.counts["deleted"],
                "paths": changed.sample(),
            }
        last = version.number - 1


def _nearest(trees: Trees, root: Node, path: bytes) -> Node:
    """The node at this path, or else its nearest existing ancestor."""
    node = root
    for name in path.split(b"/"):
        if not is_folder(node) or (inner := trees.read(node).get(name)) is None:
            break
        node = inner
    return node


def _up_to(store: Store, workspace: str, number: int, limit: int) -> list[Version]:
    with store.ctx.db.read() as tx:
        return versions.up_to(tx, store.tenant_id, workspace, number, limit)


def _lines(store: Store, node: Node | None) -> list[str] | None:
    if node is None or is_folder(node):
        return []
    if node.kind is Kind.LINK:
        return [f"link to {paths.to_text(node.target)}\n"]
    if node.size > _MAX_PATCH_SIZE:
        return None
    content = b"".join(store.reader.content(node))
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = (utf16_text(content) or "\0").encode()
    lines = content.splitlines(keepends=True)
    if b"\0" in content or len(lines) > _MAX_LINES:
        return None
    return [line.decode(errors="backslashreplace") for line in lines]


def _change(change: Change) -> FileChange:
    path, *nodes = change
    before, after = (
        describe(path, node) if isinstance(node, Node) and not is_folder(node) else None
        for node in nodes
    )
    return {
        "path": paths.to_text(path),
        "change": verb(change) or "",
        "before": before,
        "after": after,
    }


def _info(version: Version) -> VersionInfo:
    return {
        "version": version.number,
        "time": format_time(version.time),
        "actor": version.actor,
        "action": version.action,
        "run": version.run_id,
        "added": version.added,
        "changed": version.changed,
        "deleted": version.deleted,
        "paths": version.paths,
    }
