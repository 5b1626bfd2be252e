"""Folders, each stored as one chunk."""

from collections.abc import Iterable

import msgspec

from midwatch.model.files.tree import Folder, Node
from midwatch.storage.reader import Reader
from midwatch.storage.writer import Writer

decode = msgspec.msgpack.Decoder(Folder).decode


class StoredTrees:
    """Caches folders in their encoded form, which takes a third of the memory."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader = reader
        self._writer = writer
        self._cache: dict[bytes, bytes] = {}

    def read(self, folder: Node) -> Folder:
        self.prefetch([folder])
        return decode(self._cache[folder.chunks[0]]) if folder.chunks else {}

    def prefetch(self, folders: Iterable[Node]) -> None:
        wanted = {
            chunk for folder in folders for chunk in folder.chunks if chunk not in self._cache
        }
        self._cache.update(self._reader.fetch(wanted))

    def write(self, folder: Folder) -> tuple[bytes, ...]:
        if not folder:
            return ()
        encoded = msgspec.msgpack.encode({name: folder[name] for name in sorted(folder)})
        chunk = self._writer.chunk(encoded)
        self._cache[chunk] = encoded
        return (chunk,)
