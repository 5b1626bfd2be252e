"""A tree that is being edited. It reads and rewrites only the folders that it touches."""

from msgspec.structs import replace

from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.tree import Folder, Node, Trees, is_folder


class TreeEditor:
    def __init__(self, trees: Trees, root: Node, version: int = 0) -> None:
        self.trees = trees
        self._root = root
        self._version = version
        self._open: dict[bytes, Folder] = {b"": trees.read(root)}
        self._edited: set[bytes] = set()

    def get(self, path: bytes) -> Node | None:
        folder, name = paths.split(path)
        return (self._folder(folder) or {}).get(name)

    def is_empty(self, folder: bytes) -> bool:
        return not self._folder(folder)

    def set(self, path: bytes, node: Node) -> None:
        """Put a node in a folder that exists."""
        folder, name = paths.split(path)
        self._edit(folder)[name] = replace(node, version=self._version)

    def take(self, path: bytes) -> Node:
        """Remove a node, and return it with everything below it."""
        folder, name = paths.split(path)
        return self._write_back(path, self._edit(folder).pop(name))

    def save(self) -> Node:
        """Store the edits and return the new root. The editor cannot be used afterwards."""
        return self._write_back(b"", self._root)

    def _folder(self, path: bytes) -> Folder | None:
        if path not in self._open:
            node = self.get(path)
            if node is None or not is_folder(node):
                return None
            self._open[path] = self.trees.read(node)
        return self._open[path]

    def _edit(self, path: bytes) -> Folder:
        folder = self._folder(path)
        assert folder is not None, "Parents are made before their children."
        if path not in self._edited:
            self._edited.update((b"", *paths.parents(path), path))
        return folder

    def _write_back(self, path: bytes, node: Node) -> Node:
        if node.kind is not Kind.FOLDER or (folder := self._open.pop(path, None)) is None:
            return node
        for name, child in folder.items():
            folder[name] = self._write_back(paths.join(path, name), child)
        if path not in self._edited:
            return node
        self._edited.remove(path)
        return replace(
            node,
            chunks=self.trees.write(folder),
            version=self._version,
            size=sum(child.size for child in folder.values()),
            files=sum(child.files if is_folder(child) else 1 for child in folder.values()),
            folders=sum(1 + child.folders for child in folder.values() if is_folder(child)),
        )
