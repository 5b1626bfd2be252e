"""Takes what the installers left out of their sandbox. All of it is untrusted."""

import hashlib
from typing import NamedTuple

from msgspec.structs import replace
from pydantic import TypeAdapter, ValidationError

from midwatch.model.dependencies.types import Package
from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.files import paths
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.tree import EMPTY, Node, invalid_reason
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.text.escape import visible
from midwatch.model.units import MiB, format_size
from midwatch.sandbox.transfer import Files
from midwatch.service.workspaces.store import Store

_FOLDERS = (b"python", b"node", b"programs")
_REPORT = b"packages.json"
_MAX_REPORT = 2 * MiB
_PACKAGES = TypeAdapter(list[Package])


class Collected(NamedTuple):
    root: Node
    digest: str
    left_out: list[str]


def packages(sandbox: Files) -> list[Package]:
    for entry, content in sandbox.read_files([_REPORT]):
        try:
            found = _PACKAGES.validate_json(b"".join(content) if entry.size < _MAX_REPORT else b"")
        except ValidationError:
            break
        distinct = {(p["ecosystem"], _short(p["name"]), _short(p["version"])) for p in found}
        return [{"ecosystem": e, "name": n, "version": v} for e, n, v in sorted(distinct)]
    raise Invalid("A package's installer damaged the list of what was installed; remove it.")


def tree(sandbox: Files, store: Store, max_size: int) -> Collected:
    """Store the environment with no times or owners, so that equal content is stored once."""
    nodes: dict[bytes, Node] = {}
    left_out = []
    for found in sandbox.list_files(max_bytes=0):
        folder, name = paths.split(found.path)
        kept = folder in nodes if folder else name in _FOLDERS
        if kept and isinstance(found, Entry) and not invalid_reason(found):
            mode = 0o644 if found.kind is Kind.FILE and not found.mode & 0o111 else 0o755
            nodes[found.path] = replace(Node.of(found), mode=mode, mtime_ns=0)
        elif (kept or not folder) and found.path != _REPORT:
            left_out.append(visible(paths.to_text(found.path[:200])))
        if len(nodes) > paths.MAX_ENTRIES:
            raise OverLimit(
                f"The packages have over {paths.MAX_ENTRIES:,} files; declare fewer of them."
            )
    unread, size = {path: None for path, node in nodes.items() if node.kind is Kind.FILE}, 0
    for entry, content in sandbox.read_files(list(unread)):
        if (size := size + entry.size) > max_size:  # A sparse file took no disk in the sandbox.
            raise too_large(max_size)
        nodes[entry.path] = store.write_file(entry.path, nodes[entry.path], content)
        del unread[entry.path]
    editor, digest = TreeEditor(store.trees, EMPTY), hashlib.sha256()
    for path in sorted(nodes.keys() - unread.keys(), key=paths.order):
        editor.set(path, node := nodes[path])
        digest.update(b"%s\0%o\0%s\0%s\0" % (path, node.mode, node.target, node.sha256))
    return Collected(editor.save(), f"sha256:{digest.hexdigest()}", left_out)


def too_large(limit: int) -> OverLimit:
    return OverLimit(
        f"Installing needs more than {format_size(limit)} of disk; declare fewer packages, or have "
        "the operator build them into an `image`."
    )


def _short(text: str) -> str:
    return visible(text[:200])
