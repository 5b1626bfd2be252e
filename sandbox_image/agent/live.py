"""Live sync: watches and replaces workspace files while the job runs."""

import errno
import os
import select
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent import kernel, processes, transfer
from midwatch.sandbox_image.agent.folder import Cursor, Folder, write_all
from midwatch.sandbox_image.protocol import CHUNK, MAX_PATH_BYTES, Finished, Item, Replace
from midwatch.sandbox_image.wire import Channel

_ATTRIB, _CLOSE_WRITE, _MOVED_TO, _CREATE = 0x4, 0x8, 0x80, 0x100
_OVERFLOW, _IGNORED, _IS_FOLDER = 0x4000, 0x8000, 0x4000_0000
_ONLY_FOLDER, _NO_FOLLOW = 0x100_0000, 0x200_0000
_MASK = _ATTRIB | _CLOSE_WRITE | _MOVED_TO | _CREATE | _ONLY_FOLDER | _NO_FOLLOW
_EVENT = struct.Struct("iIII")
_TEMP_PREFIX = b".midwatch-draft-"
_BATCH_INTERVAL = 0.2
_BATCH = CHUNK // (MAX_PATH_BYTES + 1)


def watch(channel: Channel, folder: Folder, started_ns: Callable[[], int | None]) -> None:
    inotify = kernel.inotify_init()
    try:
        watcher = _Watcher(inotify, folder, started_ns)
        while True:
            paths = watcher.finished()
            for at in range(0, len(paths) or 1, _BATCH):
                channel.queue(Finished(paths[at : at + _BATCH]))
            channel.flush()
            due = time.monotonic() + _BATCH_INTERVAL
            while (left := due - time.monotonic()) > 0:
                watcher.listen(left)
    finally:
        os.close(inotify)


class _Watcher:
    def __init__(self, inotify: int, folder: Folder, started_ns: Callable[[], int | None]) -> None:
        self._inotify = inotify
        self._poll = select.poll()
        self._poll.register(inotify, select.POLLIN)
        self._folder = folder
        self._started_ns = started_ns
        self._watched: dict[int, bytes] = {}
        self._touched: set[bytes] = set()
        self._rescan()

    def listen(self, timeout: float) -> None:
        if not self._poll.poll(timeout * 1000):
            return
        for number, mask, name in _events(os.read(self._inotify, CHUNK)):
            if mask & _OVERFLOW:
                self._rescan()
            elif mask & _IGNORED:
                self._watched.pop(number, None)
            elif name and number in self._watched:
                path = self._watched[number] + name
                if not mask & _IS_FOLDER:
                    self._touched.add(path)
                elif mask & (_CREATE | _MOVED_TO):
                    self._touched.update(self._watch_tree(path))

    def finished(self) -> list[bytes]:
        """Changed files that are closed. One still open for writing goes in a later batch."""
        if not self._touched:
            return []
        done = self._touched - _being_written()
        self._touched -= done
        with Cursor(self._folder) as cursor:
            found = [cursor.describe(path) for path in sorted(done) if len(path) <= MAX_PATH_BYTES]
        return [
            each.path
            for each in found
            if isinstance(each, Item) and each.kind == "file" and _TEMP_PREFIX not in each.path
        ]

    def _rescan(self) -> None:
        """Rescan for files that were written before the watch began, or during an overflow."""
        paths = self._watch_tree(b"")
        if (since := self._started_ns()) is not None:
            for path in paths:
                with suppress(OSError):
                    if os.lstat(b"%s/%s" % (self._folder.path, path)).st_ctime_ns >= since:
                        self._touched.add(path)

    def _watch_tree(self, top: bytes) -> list[bytes]:
        """Watch and list a tree. Each folder is watched before it is listed, so none is missed."""
        files, pending = [], [top + b"/" if top else b""]
        while pending:
            prefix = pending.pop()
            place = b"%s/%s" % (self._folder.path, prefix.removesuffix(b"/"))
            with suppress(OSError):
                self._watched[kernel.inotify_add_watch(self._inotify, place, _MASK)] = prefix
                with os.scandir(place) as entries:
                    for entry in entries:
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(prefix + entry.name + b"/")
                        else:
                            files.append(prefix + entry.name)
        return files


def _events(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    at = 0
    while at < len(data):
        number, mask, _, length = _EVENT.unpack_from(data, at)
        at += _EVENT.size + length
        yield number, mask, data[at - length : at].rstrip(b"\0")


def _being_written() -> set[bytes]:
    prefix = f"{layout.WORKSPACE}/"
    return {
        os.fsencode(path.removeprefix(prefix))
        for pid in processes.pids()
        for descriptor, path in processes.descriptors(pid).items()
        if path.startswith(prefix) and processes.writes_to(pid, descriptor)
    }


def replace(channel: Channel, folder: Folder, request: Replace) -> bool:
    new = channel.receive()
    with Cursor(folder) as cursor:
        if not isinstance(new, Item):
            return _untouched(channel, cursor, request) and _remove(cursor, request)
        chunks = transfer.content(channel) if new.kind == "file" else iter(())
        try:
            return _put(channel, cursor, request, new, chunks)
        except OSError as error:
            # The job has replaced a parent folder with a file or a link.
            if error.errno not in (errno.ENOTDIR, errno.ELOOP, errno.ENOENT, errno.EISDIR):
                raise
            for _ in chunks:
                pass
            return False


def _put(
    channel: Channel, cursor: Cursor, request: Replace, new: Item, chunks: Iterator[bytes]
) -> bool:
    if new.kind == "folder":
        if untouched := _untouched(channel, cursor, request):
            cursor.write(new, ())
            cursor.set_metadata(new)
        return untouched
    parent, name = cursor.locate(new.path, make=True)
    temp = _TEMP_PREFIX + os.urandom(8).hex().encode()
    try:
        cursor.write(new._replace(path=new.path.removesuffix(name) + temp), chunks)
        if not _untouched(channel, cursor, request):
            return False
        try:
            os.rename(temp, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError as error:
            if error.errno != errno.EBUSY or new.kind != "file":
                raise
            _overwrite(parent, temp, name, new)
        return True
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temp, dir_fd=parent)


def _overwrite(parent: int, temp: bytes, name: bytes, new: Item) -> None:
    """Overwrite in place: a protected file is a mount point, which a rename cannot replace."""

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)

    with open(temp, "rb", opener=opener) as source, open(name, "wb", opener=opener) as target:
        write_all(target.fileno(), iter(lambda: source.read(CHUNK), b""))
        os.fchmod(target.fileno(), new.mode)
        os.utime(target.fileno(), ns=(new.mtime_ns, new.mtime_ns))


def _remove(cursor: Cursor, request: Replace) -> bool:
    try:
        parent, name = cursor.locate(request.path)
        os.unlink(name, dir_fd=parent)
    except OSError:
        return False
    return True


def _untouched(channel: Channel, cursor: Cursor, expected: Replace) -> bool:
    found = cursor.describe(expected.path)
    if not isinstance(found, Item) or found.kind != "file" or not expected.sha256:
        return found is None and not expected.sha256
    return (
        transfer.sha256(cursor, found, transfer.keepalive_sender(channel)) == expected.sha256
        and expected.path not in _being_written()
        and cursor.describe(expected.path) == found
    )
