"""What each task could use through the gateway, and the real credentials that it could read."""

from collections.abc import Callable, Iterator
from functools import cache, partial

from midwatch.model.access import Caller, Right
from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.scope import Scope, is_protected
from midwatch.model.files.tree import Node, walk
from midwatch.model.network.policy import Policy
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.secrets.envfile import secret_part, secret_values
from midwatch.model.secrets.fit import overlap
from midwatch.model.secrets.key_patterns import find_keys
from midwatch.model.secrets.types import RawCredential, TaskInventory, UsableSecret
from midwatch.model.secrets.values import Secret
from midwatch.model.task import TaskSpec
from midwatch.model.units import KiB
from midwatch.records import secrets, tasks
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.secrets.vault import unseal
from midwatch.service.workspaces import commit
from midwatch.service.workspaces.protected import protected_files
from midwatch.service.workspaces.store import Store

_MAX_FILE_SIZE, _MAX_FILES = 64 * KiB, 5000
# Libraries are full of keys for their own tests.
_INSTALLED = {b"node_modules", b"site-packages"}

_Found = list[tuple[bytes, str]]  # Each a path, and what is there.


def inventory(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None = None, limit: int = PAGE_SIZE
) -> Page[TaskInventory]:
    """Of a task whose newest revision awaits approval, both that and the approved one count."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        specs = {
            task.name: [
                tasks.revision(tx, tenant.id, digest).spec
                for digest in dict.fromkeys((task.approved_digest, task.digest))
                if digest
            ]
            for task in tasks.of_tenant(tx, tenant.id, after or "", limit + 1)
        }
        rows = secrets.usable(tx, tenant.id)
    stored = {name: unseal(ctx, row) for name, row in rows.items()}
    in_workspace = cache(partial(_in_workspace, ctx, tenant.id))
    items: list[TaskInventory] = []
    for name, revisions in specs.items():
        granted = dict.fromkeys(one for spec in revisions for one in spec.secrets)
        usable = [_usable(one, stored.get(one), revisions) for one in granted]
        raw = {tuple(r.values()): r for spec in revisions for r in _raw(spec, in_workspace)}
        items.append({"task": name, "secrets": usable, "raw": list(raw.values())})
    return page_of(items, limit, lambda item: item["task"])


def _usable(name: str, secret: Secret | None, revisions: list[TaskSpec]) -> UsableSecret:
    if secret is None:
        return {"name": name, "kind": None, "hosts": [], "shared": False}
    policies = [Policy.of(spec) for spec in revisions if name in spec.secrets]
    allowed = {rule.host for policy in policies for rule in policy.allow + policy.ask}
    hosts = [host for host in secret.hosts if any(overlap(host, other) for other in allowed)]
    return {"name": name, "kind": secret.kind, "hosts": hosts, "shared": secret.shared}


def _raw(spec: TaskSpec, in_workspace: Callable[[str], _Found]) -> Iterator[RawCredential]:
    for source, variables in (("env", spec.env), ("params", spec.params)):
        for name, value in variables.items():
            if secret_part(name, value):
                yield {"source": source, "path": None, "name": name}
    for name, _ in find_keys(" ".join(spec.argv).encode()):
        yield {"source": "command", "path": None, "name": name}
    scope = Scope(spec)
    for path, name in in_workspace(spec.workspace):
        if scope.sees(path, folder=False):
            yield {"source": "workspace", "path": paths.to_text(path), "name": name}


def _in_workspace(ctx: Context, tenant_id: str, workspace: str) -> _Found:
    store = Store(ctx, tenant_id)
    if (head := commit.head(store, workspace)) is None:
        return []
    protected = protected_files(store, head.root)
    found = [(path, name) for path, content in protected for name in secret_values(path, content)]
    ordinary = _ordinary_files(store, head.root)
    return found + [(path, name) for path, content in ordinary for name, _ in find_keys(content)]


def _ordinary_files(store: Store, root: Node) -> Iterator[tuple[bytes, bytes]]:
    small = [
        (path, node)
        for path, node in walk(store.trees, root)
        if node.kind is Kind.FILE
        and node.size <= _MAX_FILE_SIZE
        and not is_protected(path)
        and _INSTALLED.isdisjoint(path.split(b"/"))
    ]
    small.sort(key=lambda item: item[0].count(b"/"))
    for entry, content in store.reader.files(small[:_MAX_FILES]):
        yield entry.path, b"".join(content)
