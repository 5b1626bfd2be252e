"""The guardrail `read_first`: flags the files that a job replaced without having read them."""

import posixpath
from collections.abc import Mapping, Set
from typing import NamedTuple

from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.guardrails import NOT_READ, Flag, in_tool_folder
from midwatch.model.files.tree import Change, Node

_ROOT = b"/workspace/"
_MAX_LINKS = 8
# Some editors rename a file, and read it under that name. git writes NAME.lock, and renames it.
_OTHER_NAMES = (b"~", b".bak", b".orig", b".old", b".lock")


class Reads(NamedTuple):
    """What the system-call trace says about the workspace's files."""

    cleared: Set[bytes]  # Read before they were replaced, or only edited. As the job named them.
    complete: bool


def warnings(reads: Reads | None) -> list[str]:
    if reads is None:
        why = "There is no system-call trace of this run, so `read_first` was not checked"
    elif not reads.complete:
        why = "The system-call trace dropped events, so `read_first` may have missed reads"
    else:
        return []
    return [f"{why}, and holds nothing back."]


def review(changes: list[Change], files: Mapping[bytes, Node], reads: Reads) -> list[Flag]:
    """`files` is all that the job was given. It could not have read any other."""
    nodes = (*files.items(), *((path, after) for path, _, after in changes if after))
    links = {path: node.target for path, node in nodes if node.kind is Kind.LINK}
    cleared = {_resolved(path, links) for path in reads.cleared} if links else reads.cleared
    backed_up = {after.sha256 for _, before, after in changes if after and not before}
    return [
        Flag(path, NOT_READ, "was replaced, though the job had not read it")
        for path, before, after in changes
        if path in files
        and before
        and after
        and before.kind is after.kind is Kind.FILE
        and before.size > 0
        and before.sha256 != after.sha256
        and not in_tool_folder(path)
        and before.sha256 not in backed_up
        and not any(path + ending in cleared for ending in (b"", *_OTHER_NAMES))
        and _is_traced(path)
    ]


def _resolved(path: bytes, links: Mapping[bytes, bytes]) -> bytes:
    for _ in range(_MAX_LINKS):
        link = next((part for part in (*paths.parents(path), path) if part in links), None)
        if link is None:
            break
        target = posixpath.join(_ROOT, paths.split(link)[0], links[link])
        path = posixpath.normpath(target + path[len(link) :]).removeprefix(_ROOT)
    return path


def _is_traced(path: bytes) -> bool:
    """gVisor reports no call that names a path which is not UTF-8."""
    return path.decode(errors="ignore").encode() == path
