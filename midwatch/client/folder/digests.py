"""The SHA-256 of local files: always from content, since an edit can keep size and mtime."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from blake3 import blake3

from midwatch.model.units import MiB

_LARGE = 4 * MiB


class Digest:
    """Hashes a stream of blocks while passing them on."""

    def __init__(self, known: dict[bytes, bytes]) -> None:
        self._known = known
        self._sha256 = hashlib.sha256()

    @property
    def value(self) -> bytes:
        return self._sha256.digest()

    def hash_blocks(self, blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
        if size < _LARGE:
            for block in blocks:
                self._sha256.update(block)
                yield block
            return
        fast_hash = blake3()
        with ThreadPoolExecutor(1, "digest") as pool:
            for block in blocks:
                hashing = pool.submit(self._sha256.update, block)
                fast_hash.update(block)
                yield block
                hashing.result()
        self._known[fast_hash.digest()] = self.value


class Digests:
    """Caches the SHA-256 of large files by their BLAKE3, which is many times faster to compute."""

    def __init__(self) -> None:
        self.known: dict[bytes, bytes] = {}  # The SHA-256 that goes with each BLAKE3.

    def new(self) -> Digest:
        return Digest(self.known)

    def of(self, read: Callable[[], Iterable[bytes]], size: int) -> bytes:
        if size < _LARGE:
            whole = hashlib.sha256()
            for block in read():
                whole.update(block)
            return whole.digest()
        if self.known:
            fast_hash = blake3()
            for block in read():
                fast_hash.update(block)
            with suppress(KeyError):
                return self.known[fast_hash.digest()]
        digest = self.new()
        for _ in digest.hash_blocks(read(), size):
            pass
        return digest.value
