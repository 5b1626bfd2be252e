"""A `.git` folder merges as one unit, since a mix of two sides is a state that neither made."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import TypeVar

from midwatch.model.files import paths
from midwatch.model.files.entry import Entry
from midwatch.model.files.tree import GIT, Node, is_folder, same_content

T = TypeVar("T")
Listing = Mapping[bytes, Node] | Mapping[bytes, Entry]

# Staging a change sets the root's entry count in the index's TREE extension to -1.
_MATCHES_A_TREE = re.compile(rb"TREE.{4}\0\d+ \d+\n", re.DOTALL)


class Winner(Enum):
    OURS = auto()
    THEIRS = auto()
    NEITHER = auto()


def root_of(path: bytes) -> bytes | None:
    """The outermost `.git` that is or contains this path."""
    if GIT not in path:
        return None
    names = path.split(b"/")
    return b"/".join(names[: names.index(GIT) + 1]) if GIT in names else None


def by_root(items: Iterable[tuple[bytes, T]]) -> dict[bytes, dict[bytes, T]]:
    """The items that are in a `.git`, grouped by it."""
    groups: dict[bytes, dict[bytes, T]] = {}
    for path, item in items:
        if root := root_of(path):
            groups.setdefault(root, {})[path] = item
    return groups


def index_of(root: bytes) -> bytes:
    return paths.join(root, b"index")


def differences(one: Listing, other: Listing) -> set[bytes]:
    """The files and links whose content differs."""

    def file(listing: Listing, path: bytes) -> Node | Entry | None:
        return None if is_folder(listing.get(path)) else listing.get(path)

    return {p for p in one.keys() | other.keys() if not same_content(file(one, p), file(other, p))}


def winner(root: bytes, base: Listing, ours: Listing, theirs: Listing) -> Winner:
    """Which side's `.git` is the result.

    A side that changed only the index yields, since even `git status` rewrites that file.
    """
    contested, index = differences(ours, theirs), {index_of(root)}
    own, other = (differences(base, side) & contested for side in (ours, theirs))
    if own and not other:
        return Winner.OURS
    if own <= index:
        return Winner.THEIRS
    return Winner.OURS if other <= index else Winner.NEITHER


def has_staged_changes(index: bytes) -> bool:
    """True also if the index does not say."""
    return not _MATCHES_A_TREE.search(index)


def describe_conflict(root: bytes, copy: bytes) -> str:
    return (
        f"{paths.to_text(root)} was changed on both sides; the other one is kept whole as "
        f"{paths.to_text(copy)}. To get its branches, run `git fetch "
        f"./{paths.to_text(paths.split(copy)[1])} 'refs/heads/*:refs/remotes/other/*'` in that "
        "repository, then delete it."
    )
