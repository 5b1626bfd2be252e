"""The SHA-256 of local files: always from their content, as size and time can outlast an edit."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from blake3 import blake3

from midwatch.model.units import MiB

_LARGE = 4 * MiB


class Digest:
    """Hashes what passes through it."""

    def __init__(self, known: dict[bytes, bytes]) -> None:
        self._known = known
        self._sha256 = hashlib.sha256()

    @property
    def value(self) -> bytes:
        return self._sha256.digest()

    def passing(self, blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
        if size < _LARGE:
            for block in blocks:
                self._sha256.update(block)
                yield block
            return
        quick = blake3()
        with ThreadPoolExecutor(1, "digest") as beside:
            for block in blocks:
                hashing = beside.submit(self._sha256.update, block)
                quick.update(block)
                yield block
                hashing.result()
        self._known[quick.digest()] = self.value


class Digests:
    """A large file that was hashed before is known again by its BLAKE3, many times sooner."""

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
            quick = blake3()
            for block in read():
                quick.update(block)
            with suppress(KeyError):
                return self.known[quick.digest()]
        digest = self.new()
        for _ in digest.passing(read(), size):
            pass
        return digest.value
