"""Reads and writes a local folder as workspace entries. It never follows a symlink inside it."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from midwatch.client.folder.digests import Digests
from midwatch.model.errors import Damaged
from midwatch.model.files import paths
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.ignore import IGNORE_FILE, MAX_SIZE, Ignore
from midwatch.model.files.transfer import BLOCK

_WINDOWS = os.name == "nt"
_NOT_ON_WINDOWS = re.compile(
    rb'[\\:*?"<>|\x00-\x1f]|[. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)(\.|/|$)|~\d(/|$)', re.I
)
_TEMP_PREFIX = b".midwatch-draft-"
_READ = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_FD_FOLDER = "/proc/self/fd"
_NAMELESS = (
    os.O_WRONLY | os.O_TMPFILE if hasattr(os, "O_TMPFILE") and os.path.isdir(_FD_FOLDER) else 0
)


def is_safe_path(path: bytes, *, windows: bool = _WINDOWS) -> bool:
    """Whether the path is safe on this system. On Windows, `..\\x` would leave the folder."""
    return not (windows and _NOT_ON_WINDOWS.search(path))


class Disk:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests = Digests()
        self._root = os.fsencode(folder) + b"/"
        self._temp_files: set[bytes] = set()

    def ignore(self) -> Ignore | None:
        entry = self.lstat(IGNORE_FILE)
        if entry is None or entry.kind is not Kind.FILE:
            return None
        with open(self.open(IGNORE_FILE), "rb") as file:
            return Ignore(file.read(MAX_SIZE + 1))

    def scan(self, ignore: Ignore, at: bytes = b"") -> Iterator[tuple[bytes, Entry | None]]:
        """Each path in `paths.order`, without its hash. None is a FIFO, socket or device."""
        for name in sorted(os.listdir(self._root + at)):
            path = paths.join(at, name)
            with suppress(FileNotFoundError):  # It was deleted after the folder was listed.
                entry = self._entry(path, os.lstat(self._root + path))
                folder = entry is not None and entry.kind is Kind.FOLDER
                if name.startswith(_TEMP_PREFIX) or ignore.covers(path, folder=folder):
                    continue
                yield paths.check(path), entry
                if folder:
                    yield from self.scan(ignore, path)

    def lstat(self, path: bytes) -> Entry | None:
        """The entry at a path, without its hash. A special file appears as an empty link."""
        try:
            return self._entry(path, os.lstat(self._root + path)) or Entry(path, Kind.LINK, 0, 0)
        except (FileNotFoundError, NotADirectoryError, UnicodeError):
            return None

    def hashed(self, entry: Entry) -> Entry:
        if entry.kind is not Kind.FILE:
            return entry
        sha256 = self.digests.of(lambda: self.read(self.open(entry.path)), entry.size)
        return replace(entry, sha256=sha256)

    def open(self, path: bytes) -> int:
        return os.open(self._root + path, _READ)

    def read(self, descriptor: int) -> Iterator[bytes]:
        try:
            while block := os.read(descriptor, BLOCK):
                yield block
        finally:
            os.close(descriptor)

    def write(self, entry: Entry, content: Iterable[bytes]) -> Entry:
        """Write a file or a link atomically, overwriting nothing, and return it as stored.

        The result has the entry's path, or a temporary name beside it that the caller must rename.
        """
        if entry.kind is Kind.FILE and (descriptor := self._open_nameless(entry)) is not None:
            return self._write_nameless(descriptor, entry, content)
        temp = self._temp_name(entry)
        try:
            if entry.kind is Kind.LINK:
                os.symlink(entry.target, self._root + temp)
            else:
                descriptor = os.open(self._root + temp, _CREATE, 0o600)
                try:
                    self._fill(descriptor, entry, content)
                finally:
                    os.close(descriptor)
            self.set_metadata(temp, entry)
        except BaseException:
            with suppress(OSError):
                os.unlink(self._root + temp)
            raise
        return self.lstat(temp) or replace(entry, path=temp)

    def set_metadata(self, path: bytes, entry: Entry) -> None:
        """Set mode and time."""
        times = (entry.mtime_ns, entry.mtime_ns)
        if entry.kind is not Kind.LINK:
            os.chmod(self._root + path, _readable_mode(entry))
            os.utime(self._root + path, ns=times)
        elif os.utime in os.supports_follow_symlinks:
            os.utime(self._root + path, ns=times, follow_symlinks=False)

    def rename(self, path: bytes, to: bytes) -> None:
        os.replace(self._root + path, self._root + to)
        self._temp_files.discard(path)

    def remove_temp_files(self) -> None:
        """Remove the files that were not renamed, even one that another thread is still writing."""
        while self._temp_files:
            with suppress(OSError):
                os.unlink(self._root + self._temp_files.pop())

    def make_folder(self, path: bytes) -> None:
        os.mkdir(self._root + path)

    def remove(self, entry: Entry) -> None:
        (os.rmdir if entry.kind is Kind.FOLDER else os.unlink)(self._root + entry.path)

    def _temp_name(self, entry: Entry) -> bytes:
        temp = paths.join(paths.split(entry.path)[0], _TEMP_PREFIX + os.urandom(6).hex().encode())
        self._temp_files.add(temp)
        return temp

    def _open_nameless(self, entry: Entry) -> int | None:
        """O_TMPFILE saves a rename, and leaves no partial file if the pull is killed."""
        folder = self._root + paths.split(entry.path)[0]
        try:
            return os.open(folder, _NAMELESS, _readable_mode(entry)) if _NAMELESS else None
        except OSError:
            return None  # Not every file system supports it.

    def _write_nameless(self, descriptor: int, entry: Entry, content: Iterable[bytes]) -> Entry:
        try:
            self._fill(descriptor, entry, content)
            os.utime(descriptor, ns=(entry.mtime_ns, entry.mtime_ns))
            stored, path = os.fstat(descriptor), entry.path
            if stored.st_mode & 0o777 != (mode := _readable_mode(entry)):  # The umask cleared bits.
                os.chmod(descriptor, mode)
                stored = os.fstat(descriptor)
            try:
                _link(descriptor, self._root + path)
            except FileExistsError:
                _link(descriptor, self._root + (path := self._temp_name(entry)))
        finally:
            os.close(descriptor)
        return Entry(path, Kind.FILE, stored.st_mode & 0o777, stored.st_mtime_ns, stored.st_size)

    def _fill(self, descriptor: int, entry: Entry, content: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        for block in content:
            digest.update(block)
            while block := block[os.write(descriptor, block) :]:
                pass
        if digest.digest() != entry.sha256:
            raise Damaged(
                f"{paths.to_text(entry.path)} arrived with other content than was stored; try "
                "again, and run `midwatch files verify`."
            )

    def _entry(self, path: bytes, status: os.stat_result) -> Entry | None:
        mode, mtime_ns = status.st_mode & (0o755 if _WINDOWS else 0o777), status.st_mtime_ns
        # The tag is that of a Windows junction, which looks like a folder and leads anywhere.
        if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == 0xA0000003:
            target = os.readlink(self._root + path).replace(os.fsencode(os.sep), b"/")
            return Entry(path, Kind.LINK, 0o777, mtime_ns, target=target)
        if stat.S_ISDIR(status.st_mode):
            return Entry(path, Kind.FOLDER, mode, mtime_ns)
        if stat.S_ISREG(status.st_mode):
            return Entry(path, Kind.FILE, mode, mtime_ns, status.st_size)
        return None


def _readable_mode(entry: Entry) -> int:
    """The owner can always read what was pulled."""
    least = 0o600 if _WINDOWS else 0o500 if entry.kind is Kind.FOLDER else 0o400
    return entry.mode & 0o777 | least


def _link(descriptor: int, path: bytes) -> None:
    # As open(2) describes. Python before 3.13 follows the link only if it is given a `src_dir_fd`.
    os.link(f"{_FD_FOLDER}/{descriptor}", path, src_dir_fd=descriptor)
