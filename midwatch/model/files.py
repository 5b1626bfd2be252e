"""What the API says about files. A path is text as `paths.to_text` writes it."""

from typing_extensions import TypedDict

DEFAULT_WORKSPACE = "default"


class WorkspaceInfo(TypedDict):
    name: str
    id: str
    version: int | None  # The head; null until something is stored.
    files: int
    size: int
    time: str | None


class FileInfo(TypedDict):
    path: str
    kind: str  # file, folder or link
    size: int
    mode: str  # In octal, such as 644.
    mtime: str
    sha256: str | None
    target: str | None


class VersionInfo(TypedDict):
    version: int
    time: str
    actor: str
    action: str  # push, run or restore
    run: str | None
    added: int
    changed: int
    deleted: int
    paths: list[str]  # The first few that changed.


class FileChange(TypedDict):
    path: str
    change: str  # added, changed or deleted
    before: FileInfo | None
    after: FileInfo | None


class Patch(TypedDict):
    path: str
    text: str | None  # A unified diff; null for what is not text, or is too large to compare.


class Pushed(TypedDict):
    version: int | None  # The head afterwards, which is a new one only if something changed.
    added: int
    changed: int
    deleted: int
    stored_bytes: int
    conflicts: list[str]
    warnings: list[str]


class Pulled(TypedDict):
    version: int | None
    added: int
    changed: int
    deleted: int
    conflicts: list[str]
    warnings: list[str]


class Verified(TypedDict):
    ok: bool
    versions: int
    packs: int
    bytes: int
    problems: list[str]


class Pruned(TypedDict):
    versions: int  # How many were removed.
    freed_bytes: int
    stored_bytes: int  # What the tenant has now.
