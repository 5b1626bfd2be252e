"""Brings a folder up to a version, and never over an edit that was made in it."""

import errno
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from midwatch.client.folder.disk import Disk, fits
from midwatch.client.folder.parallel import ParallelDownload
from midwatch.client.folder.remote import Remote
from midwatch.client.folder.state import State
from midwatch.model.files import paths
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.ignore import is_reserved
from midwatch.model.files.merge import describe_conflicts
from midwatch.model.files.tree import alike, fault, is_folder, same_content
from midwatch.model.files.types import Progress, Pulled

# What a file system answers to a name, or a kind of file, that it cannot hold.
_UNFIT = (errno.EILSEQ, errno.EINVAL, errno.ENAMETOOLONG, errno.EPERM)


class Pull:
    """With `refill`, a file that was deleted here and not changed there is written again."""

    def __init__(
        self, remote: Remote, disk: Disk, *, progress: Progress | None = None, refill: bool = True
    ) -> None:
        self._remote, self._disk = remote, disk
        self._progress = progress or (lambda done, total: None)
        self._refill = refill
        self._state = State(disk, remote)
        self._base = self._state.entries
        self._counts = Counter[str]()
        self._conflicts: dict[bytes, bytes | None] = {}
        self._warnings: list[str] = []
        self._real = {b""}  # Folders that were seen to be folders, and not links to elsewhere.
        self._opened: dict[bytes, Entry] = {}  # Folders to stamp at the end, and how.
        self._made: set[bytes] = set()
        self._writable: set[bytes] = set()
        self._label = ""
        self._keeping = threading.Lock()  # For all of the above, while files come in two lanes.
        self._over = False

    def run(self, version: int | None = None, run: str | None = None) -> Pulled:
        number, wanted = self._remote.manifest(version=version, run=run)
        committed = self._remote.committed_by(run) if run else wanted
        self._label = run or f"v{number}"
        self._disk.folder.mkdir(parents=True, exist_ok=True)
        if not self._state.known:
            self._state.save(number)  # Half a folder must never pass for one with no past.
        try:
            self._remove_all(wanted)
            coming = dict(self._plan(wanted))

            def write(path: bytes, content: Iterable[bytes]) -> None:
                self._write(wanted[path], content, coming[path])

            files = [wanted[path] for path in coming if wanted[path].kind is Kind.FILE]
            lanes = ParallelDownload(self._remote, files, self._progress)
            lanes.run(write, version=None if run else number, run=run)
            for path in coming:
                if wanted[path].kind is not Kind.FILE:
                    write(path, ())
        finally:
            with self._keeping:
                self._over = True
            self._disk.remove_drafts()
            for path in sorted(self._opened, key=paths.order, reverse=True):
                with suppress(OSError):
                    self._disk.stamp(path, self._opened[path])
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

    def _remove_all(self, wanted: dict[bytes, Entry]) -> None:
        gone = [
            p
            for p, e in self._base.items()
            if is_folder(e) != is_folder(wanted.get(p)) or p not in wanted
        ]
        for path in sorted(gone, key=paths.order, reverse=True):
            local = self._look(path)
            if local and not same_content(self._disk.hashed(local), self._base[path]):
                self._conflicts[path] = None
            elif local:
                self._open_parent(path)
                with suppress(*([OSError] if is_folder(local) else [])):  # It holds local files.
                    self._disk.remove(local)
                    self._counts["deleted"] += not is_folder(local)
                    self._opened.pop(path, None)
                    self._real.discard(path)
            del self._base[path]

    def _plan(self, wanted: dict[bytes, Entry]) -> Iterator[tuple[bytes, Entry | None]]:
        """Make the folders. Gives each path that is to be written, and what it may replace."""
        for path, entry in wanted.items():
            if not _can_hold(entry):
                self._leave_out(path, "this system cannot hold that name")
                continue
            if not self._is_reachable(path):
                continue
            # A folder may be there even so, in another letter case.
            is_new = paths.split(path)[0] in self._made and not is_folder(entry)
            before, local = self._base.get(path), None if is_new else self._disk.look(path)
            if alike(before, entry) and (local or not (self._refill or is_folder(entry))):
                continue
            if local is None and is_folder(entry):
                self._make_folder(entry)
            elif local is None:
                yield path, None
            elif same_content(local := self._disk.hashed(local), entry):
                self._restyle(local, before, entry)
            elif is_folder(entry):
                self._leave_out(path, "something of yours has its name")
            elif not same_content(before, entry):
                yield path, replace(local, sha256=b"") if same_content(local, before) else None

    def _write(self, entry: Entry, content: Iterable[bytes], replaceable: Entry | None) -> None:
        path = entry.path
        try:
            with self._keeping:
                self._check_not_over()
                self._open_parent(path)
            written = self._disk.write(entry, content)
            with self._keeping:
                self._check_not_over()
                replaced = written.path != path and self._settle(written, entry, replaceable)
                self._counts["changed" if replaced else "added"] += 1
                # With mode and time as this disk keeps them, so that a push sees no edit there.
                self._base[path] = replace(entry, mode=written.mode, mtime_ns=written.mtime_ns)
        except (OSError, UnicodeError) as error:
            self._unfit(path, error)

    def _check_not_over(self) -> None:
        """A lane that was left waiting must change nothing once the state is being saved."""
        if self._over:
            raise CancelledError

    def _settle(self, draft: Entry, entry: Entry, replaceable: Entry | None) -> bool:
        """Give a draft its name, or one beside that. Tells whether it took another's place."""
        try:
            # Looked at again only now, as it may have been edited during the download.
            local = self._disk.look(entry.path)
            place = entry.path if local in (None, replaceable) else self._aside(entry)
            self._disk.rename(draft.path, place)
        except OSError:
            self._disk.remove(draft)
            raise
        if place != entry.path:
            self._conflicts[entry.path] = place
        return local is not None and place == entry.path

    def _restyle(self, local: Entry, before: Entry | None, entry: Entry) -> None:
        """The content is right already. A mode that was changed only here stays."""
        mode = self._opened.get(entry.path, local).mode
        style = replace(entry, mode=mode) if before and before.mode == entry.mode else entry
        if is_folder(entry):
            self._opened[entry.path] = style
        elif not alike(local, style):
            self._disk.stamp(entry.path, style)
            self._counts["changed"] += 1
        self._base[entry.path] = entry

    def _make_folder(self, entry: Entry) -> None:
        self._open_parent(entry.path)
        try:
            self._disk.make_folder(entry.path)
        except (OSError, UnicodeError) as error:
            self._unfit(entry.path, error)
            return
        self._made.add(entry.path)
        self._opened[entry.path] = self._base[entry.path] = entry

    def _open_parent(self, path: bytes) -> None:
        """Tools leave read-only folders, such as Go's module cache."""
        parent = paths.split(path)[0]
        if parent and parent not in self._writable and (local := self._disk.look(parent)):
            self._writable.add(parent)
            self._opened.setdefault(parent, local)
            if local.mode & 0o700 != 0o700:
                self._disk.stamp(parent, replace(local, mode=local.mode | 0o700))

    def _is_reachable(self, path: bytes) -> bool:
        parent = paths.split(path)[0]
        if parent in self._real:
            return True
        if fits(parent) and self._is_reachable(parent) and is_folder(self._disk.look(parent)):
            self._real.add(parent)
        return parent in self._real

    def _aside(self, entry: Entry) -> bytes:
        names = (paths.beside(entry.path, self._label, number) for number in count(1))
        return next(name for name in names if self._disk.look(name) is None)

    def _unfit(self, path: bytes, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno not in _UNFIT:
            raise error
        self._leave_out(path, "this system cannot hold it")

    def _leave_out(self, path: bytes, why: str) -> None:
        self._warnings.append(f"{paths.to_text(path)} was not written, since {why}.")

    def _forget_uncommitted(self, left: dict[bytes, Entry], committed: dict[bytes, Entry]) -> None:
        """What a run did and did not commit counts as an edit made here, ready to be pushed."""
        for path in left.keys() | committed.keys():
            after, before = left.get(path), committed.get(path)
            if alike(after, before) or not same_content(self._base.get(path), after):
                continue  # The run's change landed, or this pull did not get as far as that path.
            if before is None:
                del self._base[path]
            elif _can_hold(before) and (after or not self._look(path)):
                self._base[path] = before

    def _look(self, path: bytes) -> Entry | None:
        return self._disk.look(path) if self._is_reachable(path) else None


def _can_hold(entry: Entry) -> bool:
    return not (fault(entry) or is_reserved(entry.path)) and fits(entry.path)
