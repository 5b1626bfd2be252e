"""File operations in a directory tree. The agent is root, so it never follows a job's symlinks."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from midwatch.sandbox_image.protocol import MAX_PATH_BYTES, Item, Skipped

_NO_FOLLOW = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_SPECIAL = {stat.S_IFIFO: "fifo", stat.S_IFSOCK: "socket"}


class Folder:
    def __init__(self, path: str, owner: int) -> None:
        self.path = path.encode()
        self.owner = owner


class Cursor:
    """One thread's position in a folder. It keeps parents open, so siblings share one lookup."""

    def __init__(self, folder: Folder) -> None:
        self._owner = folder.owner
        self._names: list[bytes] = []
        self._open = [os.open(folder.path, _NO_FOLLOW)]

    def __enter__(self) -> "Cursor":
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            os.close(self._open.pop())

    def locate(self, path: bytes, make: bool = False) -> tuple[int, bytes]:
        """The parent's descriptor, valid until the next call, and the path's last component."""
        *names, name = path.split(b"/")
        while self._names != names[: len(self._names)]:
            self._names.pop()
            os.close(self._open.pop())
        for step in names[len(self._names) :]:
            try:
                inner = _open_folder(self._open[-1], step)
            except FileNotFoundError:
                if not make:
                    raise
                self._make_folder(self._open[-1], step)
                inner = _open_folder(self._open[-1], step)
            self._open.append(inner)
            self._names.append(step)
        return self._open[-1], name

    def describe(self, path: bytes) -> Item | Skipped | None:
        try:
            parent, name = self.locate(path)
            status = os.lstat(name, dir_fd=parent)
            if stat.S_ISLNK(status.st_mode):
                return item(path, "link", status)._replace(target=os.readlink(name, dir_fd=parent))
        except OSError as error:
            _raise_unless_gone(error)
            return None
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            return item(path, "file" if stat.S_ISREG(status.st_mode) else "folder", status)
        return Skipped(path, _SPECIAL.get(stat.S_IFMT(status.st_mode), "device"))

    def walk(self, top: bytes = b"") -> Iterator[Item | Skipped]:
        """Yield everything below `top`, each folder before its contents."""
        pending = self._children(top)
        while pending:
            found = self.describe(pending.pop())
            if isinstance(found, Item) and found.kind == "folder":
                children = self._children(found.path)
                if max(map(len, children), default=0) > MAX_PATH_BYTES:
                    found = Skipped(found.path, "too_deep")
                else:
                    pending += children
            if found:
                yield found

    def read(self, path: bytes) -> int | None:
        """Open a file safely, even if a symlink or a FIFO has replaced it. None if it is gone."""
        try:
            parent, name = self.locate(path)
            return os.open(name, _NO_FOLLOW, dir_fd=parent)
        except OSError as error:
            _raise_unless_gone(error)
            return None

    def write(self, new: Item, chunks: Iterable[bytes]) -> None:
        """Create the item, replacing any file or link. Call `set_metadata` on a filled folder."""
        parent, name = self.locate(new.path, make=True)
        try:
            self._create(parent, name, new, chunks)
        except FileExistsError:
            if new.kind != "folder" or not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                os.unlink(name, dir_fd=parent)
                self._create(parent, name, new, chunks)

    def set_metadata(self, folder: Item) -> None:
        parent, _ = self.locate(folder.path + b"/")
        os.fchmod(parent, self._mode(folder))
        os.utime(parent, ns=(folder.mtime_ns, folder.mtime_ns))

    def _create(self, parent: int, name: bytes, new: Item, chunks: Iterable[bytes]) -> None:
        times = (new.mtime_ns, new.mtime_ns)
        if new.kind == "folder":
            self._make_folder(parent, name)
        elif new.kind == "link":
            os.symlink(new.target, name, dir_fd=parent)
            os.chown(name, self._owner, self._owner, dir_fd=parent, follow_symlinks=False)
            os.utime(name, ns=times, dir_fd=parent, follow_symlinks=False)
        else:
            mode = self._mode(new)
            file = os.open(name, _NEW_FILE, mode, dir_fd=parent)
            try:
                write_all(file, chunks)
                if self._owner:
                    os.fchown(file, self._owner, self._owner)
                if mode & 0o022:  # Restore the bits that the umask cleared.
                    os.fchmod(file, mode)
                os.utime(file, ns=times)
            finally:
                os.close(file)

    def _make_folder(self, parent: int, name: bytes) -> None:
        os.mkdir(name, 0o755, dir_fd=parent)
        os.chown(name, self._owner, self._owner, dir_fd=parent, follow_symlinks=False)

    def _mode(self, new: Item) -> int:
        if self._owner:
            return new.mode
        # The job may read and run root's files, but never change them.
        return 0o755 if new.kind == "folder" or new.mode & 0o111 else 0o644

    def _children(self, path: bytes) -> list[bytes]:
        prefix = path + b"/" if path else b""
        with suppress(FileNotFoundError, NotADirectoryError):
            names = os.listdir(self.locate(prefix)[0])
            return sorted((prefix + os.fsencode(name) for name in names), reverse=True)
        return []


def item(path: bytes, kind: str, status: os.stat_result) -> Item:
    size = status.st_size if kind == "file" else 0
    return Item(path, kind, status.st_mode & 0o777, status.st_mtime_ns, size)


def write_all(file: int, chunks: Iterable[bytes]) -> None:
    for chunk in chunks:
        while chunk:
            chunk = chunk[os.write(file, chunk) :]


def _open_folder(parent: int, name: bytes) -> int:
    """Open a folder without O_DIRECTORY, which makes gVisor follow a link despite O_NOFOLLOW."""
    try:
        found = os.open(name, _NO_FOLLOW, dir_fd=parent)
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.ENXIO):
            raise
    else:
        if stat.S_ISDIR(os.fstat(found).st_mode):
            return found
        os.close(found)
    raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), name)


def _raise_unless_gone(error: OSError) -> None:
    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL):
        raise error
