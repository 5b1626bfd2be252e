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

_MAX_UPLOADS = 2


class Writer:
    """Other writers cannot reuse this one's packs until the caller records them.

    `check_quota` is called with the packs' total size as it grows, and raises to stop the writer.
    """

    def __init__(self, packs: Packs, locate: Locate, check_quota: Callable[[int], None]) -> None:
        self.written: list[Pack] = []
        self.reused: set[bytes] = set()  # Not uploaded, since the tenant already had them.
        self._packs = packs
        self._locate = locate
        self._check_quota = check_quota
        self._naming_key = packs.key.derive("chunk")
        self._seen: set[bytes] = set()
        self._batch: dict[bytes, bytes] = {}
        self._batch_size = 0
        self._threads = ThreadPoolExecutor(_MAX_UPLOADS, "pack")
        self._uploads: deque[Future[Pack]] = deque()

    @property
    def size(self) -> int:
        return sum(pack.size for pack in self.written)

    def file(self, path: bytes, node: Node, content: Iterable[bytes]) -> Node:
        """Store the content and return its node, with a computed size and hash, not the claimed."""
        whole, size, chunks = hashlib.sha256(), 0, list[bytes]()
        for data in _split(content):
            size += len(data)
            paths.check_size(path, size)
            whole.update(data)
            # Most files are one chunk, and need hashing only once.
            chunks.append(self._add(data, (hashlib.sha256(data) if chunks else whole).digest()))
            if self.written and not self._batch:
                self._check_quota(self.size)
        return replace(node, size=size, sha256=whole.digest(), chunks=tuple(chunks))

    def chunk(self, data: bytes) -> bytes:
        return self._add(data, hashlib.sha256(data).digest())

    def flush(self) -> None:
        self._send()
        self._await_uploads(0)

    def discard(self) -> None:
        """Delete the packs that were not recorded. If that fails, a later prune deletes them."""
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
            self._await_uploads(_MAX_UPLOADS - 1)
            self._uploads.append(self._threads.submit(self._packs.write, batch))

    def _await_uploads(self, max_pending: int) -> None:
        while len(self._uploads) > max_pending:
            self.written.append(self._uploads.popleft().result())


def _split(content: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes in pieces of CHUNK_SIZE. A piece that fits already is not copied."""
    pieces: list[bytes] = []
    size = 0
    for data in content:
        while size + len(data) >= CHUNK_SIZE:
            missing = CHUNK_SIZE - size
            yield b"".join((*pieces, data[:missing]))
            pieces, size, data = [], 0, data[missing:]
        if data:
            pieces.append(data)
            size += len(data)
    if pieces:
        yield b"".join(pieces)
