"""A three-way merge by path. In a conflict, the content of both sides is kept."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from midwatch.model.files import paths, repository
from midwatch.model.files.entry import Kind
from midwatch.model.files.repository import Winner
from midwatch.model.files.tree import (
    Change,
    Node,
    is_folder,
    same_content,
    same_content_and_metadata,
    walk,
)
from midwatch.model.files.tree_editor import TreeEditor

_MAX_LISTED_PATHS = 50  # For `files log` and the audit log.
_SAMPLE = 5


@dataclass
class ChangeCounts:
    """Counts of changed files and links. Folders are not counted."""

    counts: Counter[str] = field(default_factory=Counter)
    first: list[tuple[str, bytes]] = field(default_factory=list)
    first_outside_git: list[bytes] = field(default_factory=list)
    any: bool = False

    def add(self, change: Change) -> None:
        path, before, after = change
        # A temporary file changes its folder's mtime, which does not count as a change.
        if before and after and is_folder(before) and is_folder(after):
            self.any |= before.mode != after.mode
            return
        self.any = True
        if action := verb(change):
            self.counts[action] += 1
            if len(self.first) < _MAX_LISTED_PATHS:
                self.first.append((action, path))
            if len(self.first_outside_git) < _SAMPLE and not repository.root_of(path):
                self.first_outside_git.append(path)

    def sample(self) -> list[str]:
        """A few paths for a person to read, so git's own files come last."""
        found = dict.fromkeys([*self.first_outside_git, *(path for _, path in self.first)])
        return [paths.to_text(path) for path in list(found)[:_SAMPLE]]

    @classmethod
    def of(cls, changes: Iterable[Change]) -> "ChangeCounts":
        counts = cls()
        for change in changes:
            counts.add(change)
        return counts


@dataclass
class MergeResult:
    changes: ChangeCounts = field(default_factory=ChangeCounts)
    # Each conflicting path and its conflict copy. None if an edit won over a deletion.
    conflicts: dict[bytes, bytes | None] = field(default_factory=dict)


def verb(change: Change) -> str | None:
    """What happened to the file or link at this path, if there is one on either side."""
    was, now = (node is not None and not is_folder(node) for node in (change.before, change.after))
    return "changed" if was and now else "added" if now else "deleted" if was else None


def only_removes(changes: Iterable[Change]) -> bool:
    """Deletions are exempt from the storage limit, so that a full tenant can free space."""
    return all(c.after is None or (is_folder(c.before) and is_folder(c.after)) for c in changes)


def is_bulk_delete(deleted: int, files: int) -> bool:
    return deleted >= 20 and deleted * 2 > files


def describe_conflicts(conflicts: Mapping[bytes, bytes | None]) -> dict[str, str]:
    """A message for each conflicting path."""
    return {paths.to_text(path): _describe_conflict(path, copy) for path, copy in conflicts.items()}


def _describe_conflict(path: bytes, copy: bytes | None) -> str:
    name = paths.to_text(path)
    if copy is None:
        return f"{name} was deleted on one side and changed on the other; the changed one is kept."
    if repository.root_of(path) == path:
        return repository.describe_conflict(path, copy)
    return f"{name} was changed on both sides; the other one is kept as {paths.to_text(copy)}."


def merge(
    editor: TreeEditor, changes: Iterable[Change], conflict_label: str | Callable[[Node], str]
) -> MergeResult:
    """Apply changes whose `before` is what their author saw, to a tree that may have changed.

    `conflict_label` labels conflict copies, and decides which side becomes the copy. A run passes
    its id, and its own file becomes the copy. A push passes a function that labels the existing
    node, which becomes the copy.
    """
    merger = _Merger(editor, conflict_label)
    ordered = list(changes)
    for root, inside in repository.by_root((change.path, change) for change in ordered).items():
        if (instead := merger.merge_repository(root, inside)) is not None:
            ordered = [change for change in ordered if change.path not in inside] + instead
    ordered.sort(key=lambda change: paths.order(change.path))
    for path, before, after in reversed(ordered):
        if before and (after is None or is_folder(before) != is_folder(after)):
            merger.remove(path, before)
    for path, before, after in ordered:
        if after:
            seen = before if is_folder(before) == is_folder(after) else None
            merger.write(path, seen, _without_children(after))
    return merger.merged


class _Merger:
    def __init__(self, editor: TreeEditor, conflict_label: str | Callable[[Node], str]) -> None:
        self.merged = MergeResult()
        self._editor = editor
        self._conflict_label = conflict_label
        self._folders = {b"": b""}  # Maps the author's folders to their merged paths.

    def merge_repository(self, root: bytes, changes: dict[bytes, Change]) -> list[Change] | None:
        """What to apply in place of these changes, or None if they can be merged path by path."""
        if root not in changes:
            return None
        (_, before, after), current = changes[root], self._editor.get(root)
        if not all(node is None or is_folder(node) for node in (before, after, current)):
            return None  # A worktree's or a submodule's `.git` is a file.
        # A push's `before` has no listing. Its client sends a contested repository as a new one.
        if not (before or current) or (before and not before.chunks):
            return None
        if before and current and before.chunks == current.chunks:
            return None
        base, theirs = self._listing(root, before), self._listing(root, current)
        if current and not repository.differences(base, theirs):
            return None
        edited = {**base, **{path: change.after for path, change in changes.items()}}
        ours = {path: node for path, node in edited.items() if node}
        winner = repository.winner(root, base, ours, theirs)
        if winner is Winner.THEIRS:
            return []
        if winner is Winner.OURS and current:
            return [Change(p, theirs.get(p), ours.get(p)) for p in theirs.keys() | ours.keys()]
        dest = root
        if current is None or after is None:
            self.merged.conflicts[root] = None
        elif isinstance(self._conflict_label, str):
            self.merged.conflicts[root] = dest = self._unused_name(root, self._conflict_label)
        else:
            copy = self._unused_name(root, self._conflict_label(current))
            self._set(copy, self._editor.take(root))
            self.merged.conflicts[root] = copy
        return [Change(dest + path.removeprefix(root), None, node) for path, node in ours.items()]

    def _listing(self, root: bytes, folder: Node | None) -> dict[bytes, Node]:
        return {root: folder, **dict(walk(self._editor.trees, folder, root))} if folder else {}

    def remove(self, path: bytes, before: Node) -> None:
        current = self._editor.get(path)
        if current is None:
            return
        if not same_content(current, before):
            self.merged.conflicts[path] = None
        elif self._editor.is_empty(path):
            self._take(path)

    def write(self, path: bytes, before: Node | None, after: Node) -> None:
        if before and same_content(before, after):
            self._update_metadata(path, before, after)
            return
        dest = self._destination(path, after)
        current = self._editor.get(dest)
        if current and same_content(current, after):
            if before:
                self._update_metadata(dest, before, after)
        elif current and before and same_content(current, before):
            self._set(
                dest, replace(after, mode=_merge_value(before.mode, after.mode, current.mode))
            )
        elif current:
            dest = self._resolve_conflict(dest, current, before, after)
        else:
            if before:
                self.merged.conflicts[dest] = None
            self._set(dest, after)
        if is_folder(after):
            self._folders[path] = dest

    def _update_metadata(self, path: bytes, before: Node, after: Node) -> None:
        """Apply a new mode or mtime. This never conflicts with an edit or a deletion."""
        if (current := self._editor.get(path)) and current.kind is after.kind:
            mode, mtime_ns = _merge_value(before.mode, after.mode, current.mode), current.mtime_ns
            if same_content(current, after):
                mtime_ns = _merge_value(before.mtime_ns, after.mtime_ns, current.mtime_ns)
            self._set(path, replace(current, mode=mode, mtime_ns=mtime_ns))

    def _destination(self, path: bytes, node: Node) -> bytes:
        """The path in the merged tree. Creates its parent folder if needed."""
        folder, name = paths.split(path)
        if folder not in self._folders:
            self.write(folder, None, Node(Kind.FOLDER, mtime_ns=node.mtime_ns))
        return paths.join(self._folders[folder], name)

    def _resolve_conflict(
        self, path: bytes, current: Node, before: Node | None, after: Node
    ) -> bytes:
        if isinstance(self._conflict_label, str):
            # With live sync a run may write the file again, which updates its own copy.
            copy = dest = self._unused_name(path, self._conflict_label, before, after)
            if not same_content(self._editor.get(copy), after):
                self._set(copy, after)
        else:
            copy, dest = self._unused_name(path, self._conflict_label(current)), path
            self._set(copy, self._editor.take(path))
            self._editor.set(path, after)
            self.merged.changes.add(Change(path, current, after))
        self.merged.conflicts[path] = copy
        return dest

    def _unused_name(self, path: bytes, label: str, *replaceable: Node | None) -> bytes:
        names = (paths.conflict_copy_name(path, label, number) for number in count(1))
        return next(
            name
            for name in names
            if any(same_content(self._editor.get(name), node) for node in (None, *replaceable))
        )

    def _set(self, path: bytes, node: Node) -> None:
        if not same_content_and_metadata(current := self._editor.get(path), node):
            self._editor.set(path, node)
            self.merged.changes.add(Change(path, current, node))

    def _take(self, path: bytes) -> None:
        self.merged.changes.add(Change(path, self._editor.take(path), None))


def _without_children(node: Node) -> Node:
    """A folder without its contents, which come as changes of their own."""
    return Node(Kind.FOLDER, node.mode, node.mtime_ns) if is_folder(node) else node


def _merge_value(before: int, after: int, current: int) -> int:
    return current if after == before else after
