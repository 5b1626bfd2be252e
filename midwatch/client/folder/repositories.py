"""Keeps a pull from mixing a local `.git` folder with the workspace's."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from midwatch.client.folder.disk import Disk
from midwatch.model.files import repository
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.ignore import Ignore
from midwatch.model.files.repository import Winner
from midwatch.model.files.tree import is_folder

Entries = dict[bytes, Entry]


class Repositories:
    """Edits a pull's `base`, and what it is to write, so that merging by path keeps each whole."""

    def __init__(
        self,
        disk: Disk,
        base: Entries,
        lstat: Callable[[bytes], Entry | None],
        copy_name: Callable[[bytes], bytes],
    ) -> None:
        self._disk, self._base, self._lstat, self._copy_name = disk, base, lstat, copy_name
        self.conflicts: dict[bytes, bytes | None] = {}
        self.sources: Entries = {}  # For each path in a conflict copy, the workspace's entry.
        self._old_base: Entries = {}  # Of what the pull leaves alone.
        self._new_base: Entries = {}

    def plan(self, wanted: Entries) -> Entries:
        """What to write. Call `finish` afterwards."""
        wanted = dict(wanted)
        bases, remotes = (repository.by_root(side.items()) for side in (self._base, wanted))
        for root in sorted(bases.keys() | remotes.keys()):
            base, theirs = bases.get(root, {}), remotes.get(root, {})
            if not all(is_folder(side[root]) for side in (base, theirs) if root in side):
                continue
            if (local := self._lstat(root)) and is_folder(local):
                self._merge(local, base, theirs, wanted)
            elif repository.differences(base, theirs):
                self._leave_out(base, {}, wanted)  # It was deleted here, so all of it comes back.
        return wanted

    def finish(self, *, complete: bool) -> None:
        """A conflict copy is a local file from now on, like any other."""
        for path in self.sources:
            self._base.pop(path, None)
        self._base.update(self._new_base if complete else self._old_base | self._base)

    def _merge(self, folder: Entry, base: Entries, theirs: Entries, wanted: Entries) -> None:
        root = folder.path
        if theirs and not repository.differences(base, theirs):
            # A ref that git has deleted or packed must not come back.
            gone = [path for path in base.keys() & theirs.keys() if self._lstat(path) is None]
            self._leave_out({p: base[p] for p in gone}, {p: theirs[p] for p in gone}, wanted)
            return
        ours = self._scan(folder)
        winner = repository.winner(root, base, ours, theirs)
        if winner is Winner.THEIRS and not self._has_staged_work(root, base, ours, theirs):
            if (index := repository.index_of(root)) in ours:
                self._base[index] = ours[index]  # So that it does not count as an edit.
            return
        self._leave_out(base, theirs, wanted)
        if winner is Winner.OURS:
            return
        if not theirs:
            self.conflicts[root] = None
            return
        self.conflicts[root] = copy = self._copy_name(root)
        for path, entry in theirs.items():
            copied = copy + path.removeprefix(root)
            self.sources[copied], wanted[copied] = entry, replace(entry, path=copied)

    def _leave_out(self, base: Entries, theirs: Entries, wanted: Entries) -> None:
        for path in base:
            self._old_base[path] = self._base.pop(path)
        for path in theirs:
            self._new_base[path] = wanted.pop(path)

    def _scan(self, folder: Entry) -> Entries:
        found = {folder.path: folder}
        for path, entry in self._disk.scan(self._disk.ignore() or Ignore(), folder.path):
            if entry:
                with suppress(FileNotFoundError):
                    found[path] = self._disk.hashed(entry)
        return found

    def _has_staged_work(self, root: bytes, base: Entries, ours: Entries, theirs: Entries) -> bool:
        path = repository.index_of(root)
        edited = repository.differences(base, ours) & repository.differences(theirs, ours)
        if path not in edited or path not in ours or ours[path].kind is not Kind.FILE:
            return False
        return repository.has_staged_changes(b"".join(self._disk.read(self._disk.open(path))))
