"""A walk over many versions at once, for prune and verify."""

from collections.abc import Iterable, Iterator

from midwatch.model.files import paths
from midwatch.model.files.tree import Node, is_folder
from midwatch.storage.reader import Reader
from midwatch.storage.trees import decode

_MAX_BATCH_ENTRIES = 20_000


class TreeWalker:
    """Reads each tree once, and holds only a few at a time, however long the history is."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._visited: set[bytes] = set()

    def nodes(self, roots: Iterable[Node]) -> Iterator[tuple[bytes, Node]]:
        """The roots, and what is below them in trees that no earlier call has visited."""
        pending: list[tuple[bytes, bytes, int]] = []
        yield from self._visit(((b"", root) for root in roots), pending)
        while pending:
            batch, entries = {}, 0
            while pending and entries < _MAX_BATCH_ENTRIES:
                tree, path, at_most = pending.pop()
                batch[tree] = path
                entries += at_most
            for tree, encoded in self._reader.fetch(batch).items():
                inside = ((paths.join(batch[tree], n), node) for n, node in decode(encoded).items())
                yield from self._visit(inside, pending)

    def _visit(
        self, nodes: Iterable[tuple[bytes, Node]], pending: list[tuple[bytes, bytes, int]]
    ) -> Iterator[tuple[bytes, Node]]:
        for path, node in nodes:
            yield path, node
            if is_folder(node) and node.chunks and node.chunks[0] not in self._visited:
                self._visited.add(node.chunks[0])
                pending.append((node.chunks[0], path, node.files + node.folders))
