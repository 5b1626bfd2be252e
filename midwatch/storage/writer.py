"""Cuts content into chunks, and uploads in packs those that the tenant does not have yet."""

import hashlib
import hmac
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from midwatch.model.errors import MidwatchError
from midwatch.model.files import paths
from midwatch.model.files.tree import Node
from midwatch.storage.packs import Pack, Packs
from midwatch.storage.reader import BATCH_COUNT, BATCH_SIZE, CHUNK_SIZE, Locate

_UPLOADS = 2


class Writer:
    """Its packs are its own until the caller records them, so nobody else can come to need them.

    `check_room` is told the size of those packs as it grows, and raises to stop the writer.
    """

    def __init__(self, packs: Packs, locate: Locate, check_room: Callable[[int], None]) -> None:
        self.written: list[Pack] = []
        self.reused: set[bytes] = set()  # Left out, since the tenant had them at the time.
        self._packs = packs
        self._locate = locate
        self._check_room = check_room
        self._naming_key = packs.key.derive("chunk")
        self._seen: set[bytes] = set()
        self._batch: dict[bytes, bytes] = {}
        self._batch_size = 0
        self._threads = ThreadPoolExecutor(_UPLOADS, "pack")
        self._uploads: deque[Future[Pack]] = deque()

    @property
    def size(self) -> int:
        return sum(pack.size for pack in self.written)

    def file(self, path: bytes, node: Node, content: Iterable[bytes]) -> Node:
        """The node with this content. Its size and hash are of what came, not of what was said."""
        whole, size, chunks = hashlib.sha256(), 0, list[bytes]()
        for data in _cut(content):
            size += len(data)
            paths.check_size(path, size)
            whole.update(data)
            # Most files are one chunk, and need hashing only once.
            chunks.append(self._add(data, (hashlib.sha256(data) if chunks else whole).digest()))
            if self.written and not self._batch:
                self._check_room(self.size)
        return replace(node, size=size, sha256=whole.digest(), chunks=tuple(chunks))

    def chunk(self, data: bytes) -> bytes:
        return self._add(data, hashlib.sha256(data).digest())

    def flush(self) -> None:
        self._send()
        self._await_uploads(0)

    def discard(self) -> None:
        """Delete the packs that were not recorded. What cannot be deleted now, prune finds."""
        self._threads.shutdown()
        self.written += (upload.result() for upload in self._uploads if not upload.exception())
        with suppress(MidwatchError):
            for pack in self.written:
                self._packs.delete(pack.id)

    def _add(self, data: bytes, sha256: bytes) -> bytes:
        chunk = hmac.digest(self._naming_key, sha256, "sha256")
        if chunk not in self._seen:
            self._seen.add(chunk)
            self._batch[chunk] = data
            self._batch_size += len(data)
            if self._batch_size >= BATCH_SIZE or len(self._batch) >= BATCH_COUNT:
                self._send()
        return chunk

    def _send(self) -> None:
        batch, self._batch, self._batch_size = self._batch, {}, 0
        for chunk in self._locate(batch) if batch else ():
            self.reused.add(chunk)
            del batch[chunk]
        if batch:
            self._await_uploads(_UPLOADS - 1)
            self._uploads.append(self._threads.submit(self._packs.write, batch))

    def _await_uploads(self, leaving: int) -> None:
        while len(self._uploads) > leaving:
            self.written.append(self._uploads.popleft().result())


def _cut(content: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes in pieces of CHUNK_SIZE. A piece that fits already is not copied."""
    held: list[bytes] = []
    size = 0
    for data in content:
        while size + len(data) >= CHUNK_SIZE:
            room = CHUNK_SIZE - size
            yield b"".join((*held, data[:room]))
            held, size, data = [], 0, data[room:]
        if data:
            held.append(data)
            size += len(data)
    if held:
        yield b"".join(held)
