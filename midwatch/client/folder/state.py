"""What a folder last had in common with a workspace: the base of the next three-way merge."""

import os
from contextlib import suppress

import msgspec

from midwatch.client.folder.disk import Disk
from midwatch.client.folder.remote import Remote
from midwatch.home import write_private
from midwatch.model.errors import Invalid, RateLimited, Unavailable
from midwatch.model.files.entry import Entry
from midwatch.model.files.ignore import STATE_FOLDER

_FORMAT = 1


class _Saved(msgspec.Struct):
    format: int
    head: int
    entries: list[Entry]
    time: str | None = None  # Of the head. Version numbers are reused after a backup is restored.
    digests: dict[bytes, bytes] = {}


class State:
    def __init__(self, disk: Disk, remote: Remote) -> None:
        workspace = remote.info()
        self._remote, self._time = remote, workspace["time"]
        self.path = disk.folder / os.fsdecode(STATE_FOLDER) / _safe(workspace["id"])
        self.head = workspace["version"] or 0
        saved = self._read()
        self.known = saved is not None
        self._digests = disk.digests.known
        self._saved_digests = saved.digests if saved else {}
        self._digests |= self._saved_digests
        # Files missing from a workspace restored from backup were not deleted by a user. With
        # an empty base, push and pull keep both sides of every difference.
        common = saved.entries if saved and self._descends_from(saved) else []
        self.entries = {entry.path: entry for entry in common}

    def save(self, head: int | None) -> None:
        if head and head > self.head:
            self.head, self._time = head, None
            with suppress(Unavailable, RateLimited):  # Save the entries even if this fails.
                self._time = self._remote.time_of(head)
        digests = self._digests_in_use()
        saved = _Saved(_FORMAT, self.head, list(self.entries.values()), self._time, digests)
        write_private(self.path, msgspec.msgpack.encode(saved))
        if not self.known:
            (self.path.parent / ".gitignore").write_bytes(b"*\n")
        self.known, self._saved_digests = True, digests

    @property
    def has_new_digests(self) -> bool:
        return not self._digests_in_use().keys() <= self._saved_digests.keys()

    def _digests_in_use(self) -> dict[bytes, bytes]:
        present = {entry.sha256 for entry in self.entries.values()}
        return {
            fast_hash: sha256 for fast_hash, sha256 in self._digests.items() if sha256 in present
        }

    def _descends_from(self, saved: _Saved) -> bool:
        if saved.head > self.head:
            return False
        if saved.time is None:
            return True
        time = self._time if saved.head == self.head else self._remote.time_of(saved.head)
        return time in (saved.time, None)  # None: it was pruned.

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
        raise Invalid("The workspace's id is not valid; check that it is a Midwatch server.")
    return workspace_id
