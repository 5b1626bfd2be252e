"""A walk over many versions at once, for prune and verify."""

from collections.abc import Iterable, Iterator

from midwatch.model.files import paths
from midwatch.model.files.tree import Node, is_folder
from midwatch.storage.reader import Reader
from midwatch.storage.trees import decode

_ENTRIES_AT_ONCE = 20_000


class Survey:
    """Reads each tree once, and holds only a few at a time, however long the history is."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._met: set[bytes] = set()

    def nodes(self, roots: Iterable[Node]) -> Iterator[tuple[bytes, Node]]:
        """The roots, and what is below them in trees that no earlier call has met."""
        waiting: list[tuple[bytes, bytes, int]] = []
        yield from self._meet(((b"", root) for root in roots), waiting)
        while waiting:
            batch, entries = {}, 0
            while waiting and entries < _ENTRIES_AT_ONCE:
                tree, path, at_most = waiting.pop()
                batch[tree] = path
                entries += at_most
            for tree, encoded in self._reader.fetch(batch).items():
                inside = ((paths.join(batch[tree], n), node) for n, node in decode(encoded).items())
                yield from self._meet(inside, waiting)

    def _meet(
        self, nodes: Iterable[tuple[bytes, Node]], waiting: list[tuple[bytes, bytes, int]]
    ) -> Iterator[tuple[bytes, Node]]:
        for path, node in nodes:
            yield path, node
            if is_folder(node) and node.chunks and node.chunks[0] not in self._met:
                self._met.add(node.chunks[0])
                waiting.append((node.chunks[0], path, node.files + node.folders))
