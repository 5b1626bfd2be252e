"""A file, folder or link, as storage, the sandbox and the client all describe it."""

from enum import StrEnum

import msgspec


class Kind(StrEnum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"


class Entry(msgspec.Struct, frozen=True, gc=False):
    path: bytes  # Relative, and joined by slashes. Bytes, since a name need not be UTF-8.
    kind: Kind
    mode: int  # The permission bits alone.
    mtime_ns: int
    size: int = 0
    sha256: bytes = b""  # Of a file's content; empty where it is not known yet.
    target: bytes = b""  # Of a link.
