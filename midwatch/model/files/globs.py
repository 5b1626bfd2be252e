"""Paths and globs in a task's keys, such as `out/report.md`, `out/*.png` or `inbox/`."""

from collections.abc import Iterable

import re2

from midwatch.model.files.scope import workspace_path

_WILDCARDS = {b"**/": rb"(?:.*/)?", b"**": rb".*", b"*": rb"[^/]*", b"?": rb"[^/]"}


class Globs:
    """`*` and `?` match within a name, and `**` across folders. A folder covers all below it."""

    def __init__(self, key: str, texts: Iterable[str]) -> None:
        either = b"|".join(_regex(workspace_path(key, text, glob=True)) for text in texts)
        self._pattern = re2.compile(b"(?s)(?:%s)(?:/.*)?" % either) if either else None

    def match(self, path: bytes) -> bool:
        valid = path.decode(errors="replace").encode()  # RE2 matches no other bytes than UTF-8.
        return bool(self._pattern and self._pattern.fullmatch(valid))


def _regex(glob: bytes) -> bytes:
    parts = re2.split(rb"(\*\*/|\*\*|\*|\?)", glob or b"**")
    return b"".join(_WILDCARDS.get(part) or re2.escape(part) for part in parts)
