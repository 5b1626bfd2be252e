"""Files, from and to the host."""

import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from midwatch.sandbox_image.agent.folder import Cursor, Folder, item
from midwatch.sandbox_image.protocol import CHUNK, Busy, Data, End, Item
from midwatch.sandbox_image.wire import Channel

_LARGE = 16 * CHUNK


def receive_all(channel: Channel, folder: Folder) -> None:
    folders = []
    with Cursor(folder) as cursor:
        while isinstance(new := channel.receive(), Item):
            cursor.write(new, content(channel))
            if new.kind == "folder":
                folders.append(new)
        for each in folders:
            cursor.set_metadata(each)


def content(channel: Channel) -> Iterator[bytes]:
    while isinstance(message := channel.receive(), Data):
        yield message.data


def send_listing(channel: Channel, folder: Folder, max_bytes: int) -> None:
    """List and hash the files. All are hashed, since a write through `mmap` changes no metadata."""
    ping, listing = keepalive_sender(channel), []
    to_hash: dict[bytes, Item] = {}
    with Cursor(folder) as cursor:
        for found in cursor.walk():
            listing.append(found)
            if isinstance(found, Item) and found.kind == "file":
                max_bytes -= found.size
                if max_bytes >= 0:
                    to_hash[found.path] = found
            ping()
        large = _hash_in_thread(folder, [f for f in to_hash.values() if f.size >= _LARGE], ping)
        for found in listing:
            if file := to_hash.get(found.path):
                digest = next(large) if file.size >= _LARGE else sha256(cursor, file, ping)
                found = file._replace(sha256=digest)
            channel.queue(found)


def _hash_in_thread(folder: Folder, files: list[Item], ping: Callable[[], None]) -> Iterator[bytes]:
    """Yield the files' hashes in order, computed in a background thread."""
    done: SimpleQueue[bytes] = SimpleQueue()

    def work() -> None:
        with Cursor(folder) as cursor:
            for file in files:
                try:
                    done.put(sha256(cursor, file, lambda: None))
                except OSError:
                    done.put(b"")  # The host then asks for the file itself.

    def hashes() -> Iterator[bytes]:
        while True:
            with suppress(Empty):
                yield done.get(timeout=1)
            ping()

    if files:
        threading.Thread(target=work, daemon=True).start()
    return hashes()


def send_files(channel: Channel, folder: Folder, paths: list[bytes]) -> None:
    with Cursor(folder) as cursor:
        for path in paths:
            if (file := cursor.read(path)) is not None:
                try:
                    if stat.S_ISREG((status := os.fstat(file)).st_mode):
                        _send_file(channel, path, file, status)
                finally:
                    os.close(file)


def sha256(cursor: Cursor, found: Item, ping: Callable[[], None]) -> bytes:
    """Empty if the file has gone."""
    import hashlib  # It loads OpenSSL, which a job without files need not wait for.

    if (file := cursor.read(found.path)) is None:
        return b""
    digest = hashlib.sha256()
    try:
        for chunk in _chunks(file, found.size):
            digest.update(chunk)
            if len(chunk) == CHUNK:  # For small files, the listing itself keeps the channel active.
                ping()
    finally:
        os.close(file)
    return digest.digest()


def keepalive_sender(channel: Channel) -> Callable[[], None]:
    """A function to call often during long work. It sends `Busy`, so the host does not time out."""
    last = time.monotonic()

    def ping() -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            last = time.monotonic()
            channel.send(Busy())

    return ping


def _send_file(channel: Channel, path: bytes, file: int, before: os.stat_result) -> None:
    channel.queue(item(path, "file", before))
    sent = 0
    for chunk in _chunks(file, before.st_size):
        sent += len(chunk)
        channel.queue(Data(chunk))
    after = os.fstat(file)
    unchanged = sent == before.st_size == after.st_size and before.st_mtime_ns == after.st_mtime_ns
    channel.queue(End(unchanged))


def _chunks(file: int, size: int) -> Iterator[bytes]:
    while size and (chunk := os.read(file, min(size, CHUNK))):
        size -= len(chunk)
        yield chunk
