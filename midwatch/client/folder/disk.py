"""A local folder, in the workspace's terms. No link below it is ever followed."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from midwatch.client.folder.digests import Digests
from midwatch.model import paths
from midwatch.model.entry import Entry, Kind
from midwatch.model.errors import Damaged
from midwatch.model.ignore import IGNORE_FILE, MAX_SIZE, Ignore
from midwatch.model.transfer import BLOCK

_WINDOWS = os.name == "nt"
_NOT_ON_WINDOWS = re.compile(
    rb'[\\:*?"<>|\x00-\x1f]|[. ](/|$)|(^|/)(con|prn|aux|nul|com\d|lpt\d)(\.|/|$)|~\d(/|$)', re.I
)
_DRAFT = b".midwatch-draft-"
_READ = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def fits(path: bytes, *, windows: bool = _WINDOWS) -> bool:
    """Whether this system takes the path as it is. On Windows, `..\\x` would leave the folder."""
    return not (windows and _NOT_ON_WINDOWS.search(path))


class Disk:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests = Digests()
        self._root = os.fsencode(folder) + b"/"
        self._draft = _DRAFT + os.urandom(6).hex().encode()

    def ignore(self) -> Ignore | None:
        entry = self.look(IGNORE_FILE)
        if entry is None or entry.kind is not Kind.FILE:
            return None
        with open(self.open(IGNORE_FILE), "rb") as file:
            return Ignore(file.read(MAX_SIZE + 1))

    def scan(self, ignore: Ignore, at: bytes = b"") -> Iterator[tuple[bytes, Entry | None]]:
        """Each path in `paths.order`, without its hash. None is a FIFO, socket or device."""
        for name in sorted(os.listdir(self._root + at)):
            path = paths.join(at, name)
            with suppress(FileNotFoundError):  # It went since the folder was listed.
                entry = self._entry(path, os.lstat(self._root + path))
                folder = entry is not None and entry.kind is Kind.FOLDER
                if name.startswith(_DRAFT) or ignore.covers(path, folder=folder):
                    continue
                yield paths.check(path), entry
                if folder:
                    yield from self.scan(ignore, path)

    def look(self, path: bytes) -> Entry | None:
        """What is there, without its hash. What cannot be stored looks like a link to nothing."""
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

    def draft(self, entry: Entry, content: Iterable[bytes]) -> bytes:
        """Write a file or a link under a passing name, in the folder where it belongs."""
        draft = paths.join(paths.split(entry.path)[0], self._draft)
        try:
            if entry.kind is Kind.LINK:
                os.symlink(entry.target, self._root + draft)
            else:
                self._fill(draft, entry, content)
            self.stamp(draft, entry)
        except BaseException:
            with suppress(OSError):
                os.unlink(self._root + draft)
            raise
        return draft

    def stamp(self, path: bytes, entry: Entry) -> None:
        """Set mode and time. The owner can always read what was pulled."""
        times = (entry.mtime_ns, entry.mtime_ns)
        if entry.kind is not Kind.LINK:
            least = 0o600 if _WINDOWS else 0o500 if entry.kind is Kind.FOLDER else 0o400
            os.chmod(self._root + path, entry.mode & 0o777 | least)
            os.utime(self._root + path, ns=times)
        elif os.utime in os.supports_follow_symlinks:
            os.utime(self._root + path, ns=times, follow_symlinks=False)

    def rename(self, path: bytes, to: bytes) -> None:
        os.replace(self._root + path, self._root + to)

    def make_folder(self, path: bytes) -> None:
        os.mkdir(self._root + path)

    def remove(self, entry: Entry) -> None:
        (os.rmdir if entry.kind is Kind.FOLDER else os.unlink)(self._root + entry.path)

    def _fill(self, draft: bytes, entry: Entry, content: Iterable[bytes]) -> None:
        digest, descriptor = self.digests.new(), os.open(self._root + draft, _CREATE, 0o600)
        try:
            for block in digest.passing(content, entry.size):
                while block := block[os.write(descriptor, block) :]:
                    pass
        finally:
            os.close(descriptor)
        if digest.value != entry.sha256:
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
