"""A version of a workspace: a tree per folder, each named by its content."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import msgspec

from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.files.entry import Entry, Kind


class Node(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One name in a folder. This is a stored format: add fields only at the end."""

    kind: Kind
    mode: int = 0o755
    mtime_ns: int = 0
    size: int = 0  # For a folder, the total of all files below it.
    sha256: bytes = b""
    target: bytes = b""
    chunks: tuple[bytes, ...] = ()  # A file's content, or a folder's tree. () if empty.
    version: int = 0  # The last version that changed this or anything below it.
    files: int = 0  # Files and links below a folder.
    folders: int = 0

    @classmethod
    def of(cls, entry: Entry) -> "Node":
        """A node with no chunks, from an untrusted entry. Fields foreign to its kind are
        dropped."""
        mode, mtime_ns = entry.mode & 0o777, max(-(2**63), min(entry.mtime_ns, 2**63 - 1))
        if entry.kind is Kind.FILE:
            return cls(Kind.FILE, mode, mtime_ns, entry.size, entry.sha256)
        if entry.kind is Kind.LINK:
            return cls(Kind.LINK, 0o777, mtime_ns, target=entry.target)
        return cls(Kind.FOLDER, mode, mtime_ns)

    def entry(self, path: bytes) -> Entry:
        size = self.size if self.kind is Kind.FILE else 0
        return Entry(path, self.kind, self.mode, self.mtime_ns, size, self.sha256, self.target)


Folder = dict[bytes, Node]
EMPTY = Node(Kind.FOLDER)
GIT = b".git"


class Change(NamedTuple):
    path: bytes
    before: Node | None
    after: Node | None


class Trees(Protocol):
    """Storage for folders."""

    def read(self, folder: Node) -> Folder: ...

    def prefetch(self, folders: Iterable[Node]) -> None:
        """A hint that these are about to be read."""

    def write(self, folder: Folder) -> tuple[bytes, ...]:
        """Store a folder, and return the `chunks` of its node."""


def invalid_reason(entry: Entry) -> str | None:
    """Why a workspace cannot hold this entry, if it cannot."""
    if entry.kind is Kind.LINK and (not 0 < len(entry.target) < 4096 or b"\0" in entry.target):
        return "a link without a valid target"
    return paths.invalid_reason(entry.path)


def check_file(entry: Entry) -> Entry:
    """Only a file has content to read. A link is never followed."""
    name = paths.to_text(entry.path) or "The workspace"
    if entry.kind is Kind.FOLDER:
        raise Invalid(f"{name} is a folder; name a file in it.")
    if entry.kind is Kind.LINK:
        raise Invalid(f"{name} is a link to {paths.to_text(entry.target)}; name a file instead.")
    return entry


def is_folder(node: Node | Entry | None) -> bool:
    return node is not None and node.kind is Kind.FOLDER


def find(trees: Trees, root: Node, path: bytes) -> Node | None:
    node: Node | None = root
    for name in path.split(b"/") if path else ():
        node = trees.read(node).get(name) if node and is_folder(node) else None
    return node


def preload(trees: Trees, root: Node) -> None:
    """Fetch a whole tree with one round of requests per level, and not one per folder."""
    level = [root]
    while level:
        trees.prefetch(level)
        parents = (folder for folder in level if folder.folders)
        level = [node for f in parents for node in trees.read(f).values() if is_folder(node)]


def walk(trees: Trees, root: Node, at: bytes = b"") -> Iterator[tuple[bytes, Node]]:
    """Everything below a folder, in `paths.order`."""
    preload(trees, root)
    return _below(trees, root, at)


def _below(trees: Trees, folder: Node, prefix: bytes) -> Iterator[tuple[bytes, Node]]:
    for name, node in trees.read(folder).items():
        path = paths.join(prefix, name)
        yield path, node
        if node.kind is Kind.FOLDER:
            yield from _below(trees, node, path)


def diff(trees: Trees, old: Node | None, new: Node | None, at: bytes = b"") -> Iterator[Change]:
    """How two folders differ, level by level. Identical subtrees are not read.

    A `.git` folder is listed if anything in it differs, because a merge needs all of it.
    """
    level = [(at, _as_folder(old), _as_folder(new))]
    while level := [pair for pair in level if pair[1].chunks != pair[2].chunks]:
        trees.prefetch(folder for _, *pair in level for folder in pair)
        deeper = []
        for prefix, old_folder, new_folder in level:
            olds, news = trees.read(old_folder), trees.read(new_folder)
            for name in sorted(olds.keys() | news.keys()):
                path, before, after = paths.join(prefix, name), olds.get(name), news.get(name)
                if not same_content_and_metadata(before, after) or (
                    name == GIT and _as_folder(before).chunks != _as_folder(after).chunks
                ):
                    yield Change(path, before, after)
                if is_folder(before) or is_folder(after):
                    deeper.append((path, _as_folder(before), _as_folder(after)))
        level = deeper


def same_content(one: Node | Entry | None, other: Node | Entry | None) -> bool:
    """Any two folders count as the same, since what they hold is compared path by path."""
    if one is None or other is None:
        return one is other
    return (one.kind, one.sha256, one.target) == (other.kind, other.sha256, other.target)


def same_content_and_metadata(one: Node | Entry | None, other: Node | Entry | None) -> bool:
    """The same content, mode and time."""
    if one is None or other is None:
        return one is other
    return one.mtime_ns == other.mtime_ns and one.mode == other.mode and same_content(one, other)


def _as_folder(node: Node | None) -> Node:
    return node if node and is_folder(node) else EMPTY
