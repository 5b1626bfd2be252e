"""What a folder last had in common with a workspace: the base of the next three-way merge."""

import os
from pathlib import Path

import msgspec

from midwatch.home import write_private
from midwatch.model.entry import Entry
from midwatch.model.errors import Invalid
from midwatch.model.files import WorkspaceInfo
from midwatch.model.ignore import STATE_FOLDER

_FORMAT = 1


class _Saved(msgspec.Struct):
    format: int
    head: int
    entries: list[Entry]


class State:
    def __init__(self, folder: Path, workspace: WorkspaceInfo) -> None:
        self.path = folder / os.fsdecode(STATE_FOLDER) / _safe(workspace["id"])
        self.head = workspace["version"] or 0
        saved = self._read()
        # A workspace that went back in time was restored from a backup. What it lacks since then
        # was not deleted by anyone.
        self.known = saved is not None and saved.head <= self.head
        self.entries = {e.path: e for e in saved.entries} if saved and self.known else {}

    def save(self, head: int | None) -> None:
        self.head = max(self.head, head or 0)
        saved = _Saved(_FORMAT, self.head, list(self.entries.values()))
        write_private(self.path, msgspec.msgpack.encode(saved))
        if not self.known:
            (self.path.parent / ".gitignore").write_bytes(b"*\n")
        self.known = True

    def _read(self) -> _Saved | None:
        try:
            saved = msgspec.msgpack.decode(self.path.read_bytes(), type=_Saved)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            saved = None
        if saved is None or saved.format != _FORMAT:
            raise Invalid(
                f"{self.path} is damaged, or from a newer Midwatch; delete it and pull, which "
                "keeps your edits."
            )
        return saved


def _safe(workspace_id: str) -> str:
    if not workspace_id.isalnum():
        raise Invalid("The server named the workspace oddly; check that it is a Midwatch server.")
    return workspace_id
