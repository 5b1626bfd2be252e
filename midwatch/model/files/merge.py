"""The three-way merge by path. Whatever two sides did, the content of each survives it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.tree import Change, Node, alike, is_folder, same_content
from midwatch.model.files.tree_editor import TreeEditor

NAMED = 50  # How many changed paths a tally keeps, for the log and the audit trail.


@dataclass
class ChangeCounts:
    """Counts of files and links. Folders come and go with them, uncounted."""

    counts: Counter[str] = field(default_factory=Counter)
    first: list[tuple[str, bytes]] = field(default_factory=list)
    any: bool = False

    def add(self, change: Change) -> None:
        path, before, after = change
        # Making and removing a scratch file moves its folder's time, and that is no change.
        if before and after and is_folder(before) and is_folder(after):
            self.any |= before.mode != after.mode
            return
        self.any = True
        if word := verb(change):
            self.counts[word] += 1
            if len(self.first) < NAMED:
                self.first.append((word, path))

    def sample(self) -> list[str]:
        return [paths.to_text(path) for _, path in self.first[:5]]

    @classmethod
    def of(cls, changes: Iterable[Change]) -> "ChangeCounts":
        tally = cls()
        for change in changes:
            tally.add(change)
        return tally


@dataclass
class Merged:
    tally: ChangeCounts = field(default_factory=ChangeCounts)
    # Each contested path, and where its other side went. None: an edit outlived a deletion.
    conflicts: dict[bytes, bytes | None] = field(default_factory=dict)


def verb(change: Change) -> str | None:
    """What happened to the file or link at this path, if there is one on either side."""
    was, now = (node is not None and not is_folder(node) for node in (change.before, change.after))
    return "changed" if was and now else "added" if now else "deleted" if was else None


def only_removes(changes: Iterable[Change]) -> bool:
    """Such changes are let past the storage limit, or a tenant at its limit could not get out."""
    return all(c.after is None or (is_folder(c.before) and is_folder(c.after)) for c in changes)


def is_bulk_delete(deleted: int, files: int) -> bool:
    return deleted >= 20 and deleted * 2 > files


def describe_conflicts(conflicts: Mapping[bytes, bytes | None]) -> dict[str, str]:
    """A sentence for each contested path."""
    return {
        paths.to_text(path): (
            f"{paths.to_text(path)} was changed on both sides; the other one is kept as "
            f"{paths.to_text(aside)}."
            if aside
            else f"{paths.to_text(path)} was deleted on one side and changed on the other; "
            "the changed one is kept."
        )
        for path, aside in conflicts.items()
    }


def merge(
    draft: TreeEditor, changes: Iterable[Change], yielding: str | Callable[[Node], str]
) -> Merged:
    """Apply changes whose `before` is what their author saw, to a tree that may have moved on.

    `yielding` says who gives up a contested name, and labels the copy that is kept beside it.
    A run yields itself, and gives its id. A person keeps the name, and gives a function that
    labels the node which is moved aside.
    """
    merger = _Merger(draft, yielding)
    ordered = sorted(changes, key=lambda change: paths.order(change.path))
    for path, before, after in reversed(ordered):
        if before and (after is None or is_folder(before) != is_folder(after)):
            merger.remove(path, before)
    for path, before, after in ordered:
        if after:
            seen = before if is_folder(before) == is_folder(after) else None
            merger.write(path, seen, _bare(after))
    return merger.merged


class _Merger:
    def __init__(self, draft: TreeEditor, yielding: str | Callable[[Node], str]) -> None:
        self.merged = Merged()
        self._draft = draft
        self._yielding = yielding
        self._folders = {b"": b""}  # Where each of the author's folders is in the draft.

    def remove(self, path: bytes, before: Node) -> None:
        current = self._draft.get(path)
        if current is None:
            return
        if not same_content(current, before):
            self.merged.conflicts[path] = None
        elif self._draft.is_empty(path):
            self._take(path)

    def write(self, path: bytes, before: Node | None, after: Node) -> None:
        if before and same_content(before, after):
            self._restyle(path, before, after)
            return
        place = self._place(path, after)
        current = self._draft.get(place)
        if current and same_content(current, after):
            if before:
                self._restyle(place, before, after)
        elif current and before and same_content(current, before):
            self._set(place, replace(after, mode=_chosen(before.mode, after.mode, current.mode)))
        elif current:
            place = self._contest(place, current, before, after)
        else:
            if before:
                self.merged.conflicts[place] = None
            self._set(place, after)
        if is_folder(after):
            self._folders[path] = place

    def _restyle(self, path: bytes, before: Node, after: Node) -> None:
        """A new mode or time, which is worth no conflict with an edit or a deletion."""
        if (current := self._draft.get(path)) and current.kind is after.kind:
            mode, mtime_ns = _chosen(before.mode, after.mode, current.mode), current.mtime_ns
            if same_content(current, after):
                mtime_ns = _chosen(before.mtime_ns, after.mtime_ns, current.mtime_ns)
            self._set(path, replace(current, mode=mode, mtime_ns=mtime_ns))

    def _place(self, path: bytes, node: Node) -> bytes:
        """Where this path goes, once its folder is there."""
        folder, name = paths.split(path)
        if folder not in self._folders:
            self.write(folder, None, Node(Kind.FOLDER, mtime_ns=node.mtime_ns))
        return paths.join(self._folders[folder], name)

    def _contest(self, path: bytes, current: Node, before: Node | None, after: Node) -> bytes:
        if isinstance(self._yielding, str):
            # A live run may write a contested file again, and then updates its own copy.
            aside = place = self._free(path, self._yielding, before, after)
            if not same_content(self._draft.get(aside), after):
                self._set(aside, after)
        else:
            aside, place = self._free(path, self._yielding(current)), path
            self._set(aside, self._draft.take(path))
            self._draft.set(path, after)
            self.merged.tally.add(Change(path, current, after))
        self.merged.conflicts[path] = aside
        return place

    def _free(self, path: bytes, label: str, *replaceable: Node | None) -> bytes:
        names = (paths.beside(path, label, number) for number in count(1))
        return next(
            name
            for name in names
            if any(same_content(self._draft.get(name), node) for node in (None, *replaceable))
        )

    def _set(self, path: bytes, node: Node) -> None:
        if not alike(current := self._draft.get(path), node):
            self._draft.set(path, node)
            self.merged.tally.add(Change(path, current, node))

    def _take(self, path: bytes) -> None:
        self.merged.tally.add(Change(path, self._draft.take(path), None))


def _bare(node: Node) -> Node:
    """A folder without its contents, which come as changes of their own."""
    return Node(Kind.FOLDER, node.mode, node.mtime_ns) if is_folder(node) else node


def _chosen(before: int, after: int, current: int) -> int:
    return current if after == before else after
