"""Reverting some versions' changes in a tree that has changed since."""

from collections.abc import Iterable
from typing import NamedTuple

from midwatch.model.files import paths, repository
from midwatch.model.files.merge import merge
from midwatch.model.files.tree import Change, Node, Trees, diff, is_folder, same_content
from midwatch.model.files.tree_editor import TreeEditor


class Reversal(NamedTuple):
    changes: list[Change]
    clashes: list[bytes]  # Changed again since, and so left as they are.


def combined(changes: Iterable[Change]) -> list[Change]:
    """The net effect of changes, given oldest first.

    If someone else edited a path between two of them, only the changes after that edit count.
    """
    net: dict[bytes, Change] = {}
    for change in changes:
        earlier = net.get(change.path)
        if earlier and same_content(earlier.after, change.before):
            change = change._replace(before=earlier.before)
        net[change.path] = change
    return sorted(net.values(), key=lambda change: paths.order(change.path))


def reversal(trees: Trees, head: Node, made: list[Change]) -> Reversal:
    """The changes that revert `made` in `head`, without those that would conflict."""
    now = TreeEditor(trees, head)
    roots = repository.by_root((change.path, change) for change in made)
    changed_since = {r for r, inside in roots.items() if _repository_changed(now, r, inside.get(r))}
    clashes, changes = set[bytes](), []
    for path, before, after in made:
        current = now.get(path)
        if (root := repository.root_of(path)) and root in changed_since:
            if not _same_folder(trees, root, now.get(root), roots[root][root].before):
                clashes.add(root)
        elif same_content(current, after):
            changes.append(Change(path, current if path == root else after, before))
        elif not same_content(current, before) and not same_content(before, after):
            clashes.add(path)
    # Apply the removals to a copy, to find the paths that still cannot be restored after them.
    gone = (c for c in changes if c.after is None or is_folder(c.before) != is_folder(c.after))
    merge(now, [Change(path, current, None) for path, current, _ in gone if current], "")
    blocked = {change.path for change in changes if _is_blocked(now, change)}
    return Reversal([c for c in changes if c.path not in blocked], sorted(clashes | blocked))


def _repository_changed(now: TreeEditor, root: bytes, change: Change | None) -> bool:
    if change is None or not (is_folder(change.before) or is_folder(change.after)):
        return False
    return not _same_folder(now.trees, root, now.get(root), change.after)


def _same_folder(trees: Trees, root: bytes, one: Node | None, other: Node | None) -> bool:
    return all(same_content(c.before, c.after) for c in diff(trees, one, other, root))


def _is_blocked(now: TreeEditor, change: Change) -> bool:
    if change.after is None:
        return False
    above = (now.get(folder) for folder in paths.parents(change.path))
    return any(node and not is_folder(node) for node in above) or (
        is_folder(now.get(change.path)) and not is_folder(change.after)
    )
