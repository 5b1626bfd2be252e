"""What the API says about files. A path is text as `paths.to_text` writes it."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from typing_extensions import TypedDict

from midwatch.model.files import paths
from midwatch.model.files.entry import Entry
from midwatch.model.units import format_time

DEFAULT_WORKSPACE = "default"

Progress = Callable[[int, int], None]  # Called with the bytes done and the total.


class RejectedPath(TypedDict):
    path: str
    reason: str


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
    action: str  # push, run, restore or undo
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


class Synced(NamedTuple):
    """One event of a watch."""

    kind: str  # push, pull, or wait while it cannot sync.
    result: Pushed | Pulled | None
    why: str | None = None  # The reason for a wait.


class Verified(TypedDict):
    ok: bool
    versions: int
    packs: int
    bytes: int
    problems: list[str]


class Pruned(TypedDict):
    versions: int  # How many were removed.
    logs: int
    skills: int
    freed_bytes: int
    stored_bytes: int  # What the tenant has now, in files, logs and skills.
    log_bytes: int  # The part of that which is logs.
    warnings: list[str]


class Copied(TypedDict):
    objects: int
    bytes: int


class BackedUp(Copied):
    warnings: list[str]


class Recovered(TypedDict):
    tenants: list[str]
    versions: int
    problems: list[str]


def file_info(entry: Entry) -> FileInfo:
    mtime = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=entry.mtime_ns // 1000)
    return {
        "path": paths.to_text(entry.path),
        "kind": entry.kind.value,
        "size": entry.size,
        "mode": f"{entry.mode:03o}",
        "mtime": format_time(mtime),
        "sha256": entry.sha256.hex() or None,
        "target": paths.to_text(entry.target) or None,
    }
