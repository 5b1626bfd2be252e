"""Names that look the same but differ in their Unicode form, as macOS and Linux write them."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice

from midwatch.model.files import paths
from midwatch.model.files.tree import Change, Node, Trees
from midwatch.model.files.tree_editor import TreeEditor

_MAX_WARNINGS = 50


def twin_warnings(trees: Trees, head: Node, changes: Sequence[Change]) -> list[str]:
    """A warning for each new name that stands beside another form of itself."""
    written = [c.path for c in changes if c.after and not c.path.isascii()]
    if not written:
        return []
    tree, removed = TreeEditor(trees, head), {c.path for c in changes if c.after is None}
    new = dict.fromkeys(p for path in written for p in (*paths.parents(path), path))
    twins = (
        path
        for path in new
        if tree.get(path) is None
        and any(tree.get(other) and other not in removed for other in _other_forms(path))
    )
    return [
        f"{paths.to_text(path)} exists already with its letters in another Unicode form; both "
        "are kept, and look the same, so remove or rename one."
        for path in islice(twins, _MAX_WARNINGS)
    ]


def _other_forms(path: bytes) -> Iterator[bytes]:
    folder, name = paths.split(path)
    text = name.decode(errors="surrogateescape")
    for form in {unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)} - {text}:
        yield paths.join(folder, form.encode(errors="surrogateescape"))
