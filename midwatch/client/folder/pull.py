"""Updates a local folder to a version, without overwriting local edits."""

import errno
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from midwatch.client.folder.disk import Disk, is_safe_path
from midwatch.client.folder.parallel import ParallelDownload
from midwatch.client.folder.remote import Remote
from midwatch.client.folder.repositories import Repositories
from midwatch.client.folder.state import State
from midwatch.model.files import paths
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.ignore import is_reserved
from midwatch.model.files.merge import describe_conflicts
from midwatch.model.files.tree import (
    invalid_reason,
    is_folder,
    same_content,
    same_content_and_metadata,
)
from midwatch.model.files.types import Progress, Pulled

# The errors that a file system gives for a name or a file type that it does not support.
_UNSUPPORTED = (errno.EILSEQ, errno.EINVAL, errno.ENAMETOOLONG, errno.EPERM)


class Pull:
    """With `restore_deleted`, a file deleted locally and unchanged remotely is written again."""

    def __init__(
        self,
        remote: Remote,
        disk: Disk,
        *,
        progress: Progress | None = None,
        restore_deleted: bool = True,
    ) -> None:
        self._remote, self._disk = remote, disk
        self._progress = progress or (lambda done, total: None)
        self._restore_deleted = restore_deleted
        self._state = State(disk, remote)
        self._base = self._state.entries
        self._counts = Counter[str]()
        self._conflicts: dict[bytes, bytes | None] = {}
        self._warnings: list[str] = []
        self._real_folders = {b""}  # Paths that were checked to be folders and not symlinks.
        self._folder_metadata: dict[bytes, Entry] = {}  # Mode and mtime to set at the end.
        self._made: set[bytes] = set()
        self._writable: set[bytes] = set()
        self._label = ""
        self._lock = threading.Lock()  # Guards the fields above during the parallel download.
        self._finished = False

    def run(self, version: int | None = None, run: str | None = None) -> Pulled:
        number, wanted = self._remote.manifest(version=version, run=run)
        committed = self._remote.committed_by(run) if run else wanted
        self._label = run or f"v{number}"
        self._disk.folder.mkdir(parents=True, exist_ok=True)
        if not self._state.known:
            self._state.save(number)  # So that a partial pull is not taken for an unsynced folder.
        repositories = Repositories(self._disk, self._base, self._lstat, self._conflict_path)
        complete = False
        try:
            to_write = repositories.plan(wanted)
            self._conflicts |= repositories.conflicts
            self._remove_all(to_write)
            self._write_all(to_write, repositories.sources, None if run else number, run)
            complete = True
        finally:
            with self._lock:
                self._finished = True
            repositories.finish(complete=complete)
            self._disk.remove_temp_files()
            for path in sorted(self._folder_metadata, key=paths.order, reverse=True):
                with suppress(OSError):
                    self._disk.set_metadata(path, self._folder_metadata[path])
            if run:
                self._forget_uncommitted(wanted, committed)
            self._state.save(number)
        conflicts = describe_conflicts(dict(sorted(self._conflicts.items())))
        return {
            "version": number,
            "added": self._counts["added"],
            "changed": self._counts["changed"],
            "deleted": self._counts["deleted"],
            "conflicts": list(conflicts),
            "warnings": [*conflicts.values(), *sorted(self._warnings)],
        }

    def _write_all(
        self,
        wanted: dict[bytes, Entry],
        sources: dict[bytes, Entry],
        version: int | None,
        run: str | None,
    ) -> None:
        """`sources` has the workspace's entry for each path that is written under another name."""
        planned = dict(self._plan(wanted))
        renamed = {source.path: path for path, source in sources.items()}

        def write(path: bytes, content: Iterable[bytes]) -> None:
            path = renamed.get(path, path)
            self._write(wanted[path], content, planned[path])

        files = [sources.get(p, wanted[p]) for p in planned if wanted[p].kind is Kind.FILE]
        ParallelDownload(self._remote, files, self._progress).run(write, version=version, run=run)
        for path in planned:
            if wanted[path].kind is not Kind.FILE:
                write(path, ())

    def _remove_all(self, wanted: dict[bytes, Entry]) -> None:
        gone = [
            p
            for p, e in self._base.items()
            if is_folder(e) != is_folder(wanted.get(p)) or p not in wanted
        ]
        for path in sorted(gone, key=paths.order, reverse=True):
            local = self._lstat(path)
            if local and not same_content(self._disk.hashed(local), self._base[path]):
                self._conflicts[path] = None
            elif local:
                self._make_parent_writable(path)
                with suppress(*([OSError] if is_folder(local) else [])):  # It holds local files.
                    self._disk.remove(local)
                    self._counts["deleted"] += not is_folder(local)
                    self._folder_metadata.pop(path, None)
                    self._real_folders.discard(path)
            del self._base[path]

    def _plan(self, wanted: dict[bytes, Entry]) -> Iterator[tuple[bytes, Entry | None]]:
        """Make the folders. Yields each path to write, and what it may replace."""
        for path, entry in wanted.items():
            if not _is_supported(entry):
                self._skip(path, "this system cannot hold that name")
                continue
            if not self._is_reachable(path):
                continue
            # Even in a new parent, a folder may exist already under another letter case.
            is_new = paths.split(path)[0] in self._made and not is_folder(entry)
            before, local = self._base.get(path), None if is_new else self._disk.lstat(path)
            if same_content_and_metadata(before, entry) and (
                local or not (self._restore_deleted or is_folder(entry))
            ):
                continue
            if local is None and is_folder(entry):
                self._make_folder(entry)
            elif local is None:
                yield path, None
            elif same_content(local := self._disk.hashed(local), entry):
                self._update_metadata(local, before, entry)
            elif is_folder(entry):
                self._skip(path, "something of yours has its name")
            elif not same_content(before, entry):
                yield path, replace(local, sha256=b"") if same_content(local, before) else None

    def _write(self, entry: Entry, content: Iterable[bytes], replaceable: Entry | None) -> None:
        path = entry.path
        try:
            with self._lock:
                self._check_not_finished()
                self._make_parent_writable(path)
            written = self._disk.write(entry, content)
            with self._lock:
                self._check_not_finished()
                replaced = written.path != path and self._move_into_place(
                    written, entry, replaceable
                )
                self._counts["changed" if replaced else "added"] += 1
                # Record the mode and mtime as stored on disk, so that a push sees no edit.
                self._base[path] = replace(entry, mode=written.mode, mtime_ns=written.mtime_ns)
        except (OSError, UnicodeError) as error:
            self._skip_unsupported(path, error)

    def _check_not_finished(self) -> None:
        """A download thread that outlives the pull must not change the saved state."""
        if self._finished:
            raise CancelledError

    def _move_into_place(self, temp: Entry, entry: Entry, replaceable: Entry | None) -> bool:
        """Rename to the entry's path, or to a conflict name. True if a file was replaced."""
        try:
            # Check the local file again: it may have been edited during the download.
            local = self._disk.lstat(entry.path)
            target = entry.path if local in (None, replaceable) else self._conflict_path(entry.path)
            self._disk.rename(temp.path, target)
        except OSError:
            self._disk.remove(temp)
            raise
        if target != entry.path:
            self._conflicts[entry.path] = target
        return local is not None and target == entry.path

    def _update_metadata(self, local: Entry, before: Entry | None, entry: Entry) -> None:
        """Update a path whose content already matches. A mode changed only locally is kept."""
        mode = self._folder_metadata.get(entry.path, local).mode
        metadata = replace(entry, mode=mode) if before and before.mode == entry.mode else entry
        if is_folder(entry):
            self._folder_metadata[entry.path] = metadata
        elif not same_content_and_metadata(local, metadata):
            self._disk.set_metadata(entry.path, metadata)
            self._counts["changed"] += 1
        self._base[entry.path] = entry

    def _make_folder(self, entry: Entry) -> None:
        self._make_parent_writable(entry.path)
        try:
            self._disk.make_folder(entry.path)
        except (OSError, UnicodeError) as error:
            self._skip_unsupported(entry.path, error)
            return
        self._made.add(entry.path)
        self._folder_metadata[entry.path] = self._base[entry.path] = entry

    def _make_parent_writable(self, path: bytes) -> None:
        """Some tools leave read-only folders, such as Go's module cache."""
        parent = paths.split(path)[0]
        if parent and parent not in self._writable and (local := self._disk.lstat(parent)):
            self._writable.add(parent)
            self._folder_metadata.setdefault(parent, local)
            if local.mode & 0o700 != 0o700:
                self._disk.set_metadata(parent, replace(local, mode=local.mode | 0o700))

    def _is_reachable(self, path: bytes) -> bool:
        parent = paths.split(path)[0]
        if parent in self._real_folders:
            return True
        if (
            is_safe_path(parent)
            and self._is_reachable(parent)
            and is_folder(self._disk.lstat(parent))
        ):
            self._real_folders.add(parent)
        return parent in self._real_folders

    def _conflict_path(self, path: bytes) -> bytes:
        names = (paths.conflict_copy_name(path, self._label, number) for number in count(1))
        return next(name for name in names if self._disk.lstat(name) is None)

    def _skip_unsupported(self, path: bytes, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
            raise error
        self._skip(path, "this system cannot hold it")

    def _skip(self, path: bytes, why: str) -> None:
        self._warnings.append(f"{paths.to_text(path)} was not written, since {why}.")

    def _forget_uncommitted(self, left: dict[bytes, Entry], committed: dict[bytes, Entry]) -> None:
        """Treat the run's uncommitted changes as local edits, so that a push sends them."""
        for path in left.keys() | committed.keys():
            after, before = left.get(path), committed.get(path)
            if same_content_and_metadata(after, before) or not same_content(
                self._base.get(path), after
            ):
                continue  # The change was committed, or this pull did not reach that path.
            if before is None:
                del self._base[path]
            elif _is_supported(before) and (after or not self._lstat(path)):
                self._base[path] = before

    def _lstat(self, path: bytes) -> Entry | None:
        return self._disk.lstat(path) if self._is_reachable(path) else None


def _is_supported(entry: Entry) -> bool:
    return not (invalid_reason(entry) or is_reserved(entry.path)) and is_safe_path(entry.path)
