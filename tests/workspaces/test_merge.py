"""The merge on trees in memory, where far more cases fit than on the real store."""

from hypothesis import given, settings
from hypothesis import strategies as st

from midwatch.model.files.merge import merge
from midwatch.model.files.tree import EMPTY, Change, Node, diff, is_folder, walk
from midwatch.model.files.tree_editor import TreeEditor
from tests.workspaces.guests import FakeGuest

PATHS = st.lists(st.sampled_from(["a", "b.txt"]), min_size=1, max_size=3).map("/".join)
EDITS = st.lists(
    st.tuples(st.sampled_from(["write", "link", "remove", "chmod"]), PATHS), max_size=5
)


class TreesInMemory:
    def __init__(self):
        self._folders = []

    def read(self, folder):
        return dict(self._folders[int(folder.chunks[0])]) if folder.chunks else {}

    def prefetch(self, folders):
        pass

    def write(self, folder):
        self._folders.append(dict(sorted(folder.items())))
        return (b"%d" % (len(self._folders) - 1),) if folder else ()


def edited(**authors):
    """The entries after each author's edits in turn. No two writes have the same content."""
    folder = FakeGuest()
    for author, edits in authors.items():
        for n, (edit, path) in enumerate(edits):
            if edit == "remove":
                folder.remove(path)
            elif edit != "chmod":
                getattr(folder, edit)(path, f"{author}{n}".encode())
            elif path in folder.files():
                folder.write(path, folder.files()[path], mode=0o700)
    return folder.entries


def contents(entries):
    return {entry.sha256 or entry.target for entry in entries.values() if not is_folder(entry)}


@settings(max_examples=600)
@given(EDITS, EDITS, EDITS, st.sampled_from(["run", lambda _: "earlier"]))
def test_a_merge_keeps_all_that_neither_side_removed_and_nothing_else(
    first, ours, theirs, conflict_label
):
    trees = TreesInMemory()

    def applied(root, changes):
        editor = TreeEditor(trees, root)
        merged = merge(editor, changes, conflict_label)
        root = editor.save()
        return root, {path: node.entry(path) for path, node in walk(trees, root)}, merged

    sides = [edited(base=first), edited(base=first, us=ours), edited(base=first, they=theirs)]
    base, mine, head = (
        applied(EMPTY, [Change(path, None, Node.of(entry)) for path, entry in side.items()])[0]
        for side in sides
    )
    changes = list(diff(trees, base, mine))
    _, alone, merged = applied(base, changes)
    assert (alone, merged.conflicts) == (sides[1], {})

    root, together, _ = applied(head, changes)
    was, us, they = map(contents, sides)
    assert contents(together) == (us & they) | (us - was) | (they - was)
    assert (root.files, root.files + root.folders) == (len(contents(together)), len(together))
