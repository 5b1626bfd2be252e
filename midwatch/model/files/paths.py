"""Paths in a workspace: their limits, and their form as text."""

import re
from collections.abc import Iterator

from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.units import GiB, format_size

MAX_NAME = 255
MAX_PATH = 2048  # Leaves room below Linux's 4096 for the folder that it is pulled into.
MAX_DEPTH = 64
MAX_ENTRIES = 250_000
MAX_FILE_SIZE = 64 * GiB

_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f]|5c)")
_LOOKS_ESCAPED = re.compile(rb"\\(?=x(?:[89a-f][0-9a-f]|5c))")


def to_text(path: bytes) -> str:
    r"""A path as JSON can carry it. A byte that is not UTF-8 reads `\xff`."""
    if b"\\" in path:
        path = _LOOKS_ESCAPED.sub(rb"\\x5c", path)
    return path.decode(errors="backslashreplace")


def from_text(text: str) -> bytes:
    """The path that `to_text` wrote or a person typed. The top folder is empty."""
    try:
        typed = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise Invalid(f"{text[:80]!a} is not valid text; check the terminal's locale.") from None
    if b"\\" in typed:
        typed = _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), typed)
    path = b"/".join([name for name in typed.split(b"/") if name not in (b"", b".")])
    return path and check(path)


def invalid_reason(path: bytes) -> str | None:
    """Why a workspace cannot hold this path, if it cannot."""
    names = path.split(b"/")
    if b"\0" in path or b"" in names or b"." in names or b".." in names:
        return "not inside the workspace"
    if len(names) > MAX_DEPTH:
        return f"over {MAX_DEPTH} levels deep"
    if len(path) > MAX_PATH:
        return f"over {MAX_PATH} bytes long"
    if len(path) > MAX_NAME and max(map(len, names)) > MAX_NAME:
        return f"named with over {MAX_NAME} bytes"
    return None


def check(path: bytes) -> bytes:
    if reason := invalid_reason(path):
        raise Invalid(f"The path {to_text(path[:200])} is {reason}; rename it or leave it out.")
    return path


def check_count(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise OverLimit(
            f"A workspace holds at most {MAX_ENTRIES:,} files and folders; list what need not be "
            "kept in .midwatchignore, or use more workspaces."
        )


def check_size(path: bytes, size: int) -> None:
    if size > MAX_FILE_SIZE:
        raise OverLimit(
            f"{to_text(path[:200])} is over {format_size(MAX_FILE_SIZE)}, the most that one file "
            "may hold; split it or leave it out."
        )


def join(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def split(path: bytes) -> tuple[bytes, bytes]:
    folder, _, name = path.rpartition(b"/")
    return folder, name


def parents(path: bytes) -> Iterator[bytes]:
    """The folders above a path, outermost first, without the top one."""
    end = path.find(b"/")
    while end != -1:
        yield path[:end]
        end = path.find(b"/", end + 1)


def within(path: bytes, root: bytes) -> bool:
    return not root or path == root or path.startswith(root + b"/")


def order(path: bytes) -> bytes:
    """A sort key that puts a folder's contents right after it."""
    return path.replace(b"/", b"\0")


def conflict_copy_name(path: bytes, label: str, count: int = 1) -> bytes:
    """The name of a conflict copy: `a.conflict-LABEL.txt` for `a.txt`."""
    folder, name = split(path)
    stem, dot, extension = name.rpartition(b".")
    if not stem or len(extension) > 16:
        stem, dot, extension = name, b"", b""
    suffix = f".conflict-{label}{f'-{count}' if count > 1 else ''}".encode() + dot + extension
    if len(stem) + len(suffix) > MAX_NAME:
        stem = stem[: MAX_NAME - len(suffix)].decode(errors="ignore").encode()
    return join(folder, stem + suffix)
