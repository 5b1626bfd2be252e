"""Reading a tenant's protected files for the leak check, and erasing a tenant's objects."""

from collections.abc import Iterator
from itertools import islice

from midwatch.model.files.entry import Kind
from midwatch.model.files.scope import is_protected
from midwatch.model.files.tree import EMPTY, Node, diff
from midwatch.model.secrets.envfile import secret_values
from midwatch.model.text.escape import visible
from midwatch.model.units import KiB
from midwatch.service.context import Context
from midwatch.service.workspaces.store import Store
from midwatch.storage import layout

_MAX_FILE_SIZE, _MAX_FILES = 256 * KiB, 500


def secrets_in(store: Store, root: Node, since: Node = EMPTY) -> dict[bytes, str]:
    """Each secret in a tree's protected files, with a description that is safe to show."""
    return {
        value.encode(): visible(f"the value of {name} in {path.decode(errors='replace')}")
        for path, content in protected_files(store, root, since)
        for name, value in secret_values(path, content).items()
    }


def protected_files(store: Store, root: Node, since: Node = EMPTY) -> Iterator[tuple[bytes, bytes]]:
    """The path and content of a tree's small protected files, the shallowest first.

    Those that are the same in `since` are left out.
    """
    changed = diff(store.trees, since, root)
    files = ((path, node) for path, _, node in changed if node and node.kind is Kind.FILE)
    found = [(p, node) for p, node in files if is_protected(p) and node.size <= _MAX_FILE_SIZE]
    found.sort(key=lambda item: item[0].count(b"/"))
    for entry, content in islice(store.reader.files(found), _MAX_FILES):
        yield entry.path, b"".join(content)


def erase(ctx: Context, tenant_id: str) -> None:
    """Destroy a tenant's key, which leaves all its objects unreadable, and then delete those."""
    ctx.keyring.destroy(tenant_id)
    ctx.bucket.delete(found.name for found in ctx.bucket.list(layout.tenant(tenant_id)))
