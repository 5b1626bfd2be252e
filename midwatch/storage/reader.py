"""Reads chunks back in order, a few megabytes at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from midwatch.model.errors import Damaged, NotFound
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.tree import Node
from midwatch.model.units import MiB
from midwatch.storage.packs import ChunkLocation, Packs

CHUNK_SIZE = 1 * MiB
BATCH_SIZE = 8 * MiB
BATCH_COUNT = 4000

# Returns the pack and the location of each of these chunks. Unknown chunks are omitted.
Locate = Callable[[Collection[bytes]], dict[bytes, tuple[str, ChunkLocation]]]


class Reader:
    def __init__(self, packs: Packs, locate: Locate) -> None:
        self._packs = packs
        self._locate = locate

    def fetch(self, chunks: Collection[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        missing: set[str] = set()
        while wanted := {chunk for chunk in chunks if chunk not in found}:
            for pack_id, locations in self._by_pack(wanted).items():
                try:
                    found.update(self._packs.read(pack_id, locations))
                except NotFound as error:
                    # A prune may just have moved these chunks, so look them up again.
                    if pack_id in missing:
                        raise Damaged(str(error)) from None
                    missing.add(pack_id)
        return found

    def content(self, node: Node) -> Iterator[bytes]:
        return self._stream([node])

    def files(
        self, nodes: Collection[tuple[bytes, Node]]
    ) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        """Each entry with its content, which must be read before the next entry."""
        stream = self._stream(node for _, node in nodes if node.kind is Kind.FILE)
        for path, node in nodes:
            content = islice(stream, len(node.chunks) if node.kind is Kind.FILE else 0)
            yield node.entry(path), content
            for _ in content:
                pass

    def _stream(self, files: Iterable[Node]) -> Iterator[bytes]:
        batches = _batches(files)
        batch = next(batches, [])
        found = self.fetch(batch)
        with ThreadPoolExecutor(1, "read-ahead") as ahead:
            for following in batches:
                future = ahead.submit(self.fetch, following)
                yield from (found[chunk] for chunk in batch)
                batch, found = following, future.result()
        yield from (found[chunk] for chunk in batch)

    def _by_pack(self, chunks: set[bytes]) -> dict[str, list[ChunkLocation]]:
        places = self._locate(chunks)
        if len(places) < len(chunks):
            raise Damaged(
                "Some of this version's data is gone; if it was not pruned just now, "
                "`midwatch files verify` shows what to restore from a backup."
            )
        by_pack = defaultdict(list)
        for pack_id, location in places.values():
            by_pack[pack_id].append(location)
        return by_pack


def _batches(files: Iterable[Node]) -> Iterator[list[bytes]]:
    """Group chunks into batches. Early ones are small, so that the first bytes arrive soon."""
    batch: list[bytes] = []
    size, max_count = 0, BATCH_COUNT // 8
    for node in files:
        for chunk in node.chunks:
            batch.append(chunk)
            size += min(node.size, CHUNK_SIZE)
            if size >= BATCH_SIZE or len(batch) >= max_count:
                yield batch
                batch, size, max_count = [], 0, min(2 * max_count, BATCH_COUNT)
    if batch:
        yield batch
