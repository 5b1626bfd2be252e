"""Opening a workspace as of one version, or as a run left it."""

from dataclasses import dataclass

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Invalid, NotFound
from midwatch.model.files import paths
from midwatch.model.files.tree import EMPTY, Node, find
from midwatch.model.files.version import Version
from midwatch.model.names import check_name
from midwatch.model.runs.run import OPEN, Status
from midwatch.records import runs, snapshots, versions
from midwatch.records.database import Transaction
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.workspaces.store import Store

MAX_VERSION = 2**31 - 1


@dataclass(frozen=True)
class View:
    store: Store
    root: Node
    version: int | None  # For a run: the version that it made, or else the one it started from.
    given: Node | None = None  # For a run: what it started with.
    committed: Node | None = None  # For a run: the same, with its committed changes.

    def node(self, path: bytes) -> Node:
        if node := find(self.store.trees, self.root, path):
            return node
        raise NotFound(
            f"There is no {paths.to_text(path)} here; `midwatch files ls` lists the files."
        )


def open_store(
    ctx: Context, caller: Caller, tenant_name: str, workspace: str, right: Right = Right.READ
) -> Store:
    tenant = access.tenant(ctx, caller, tenant_name, right)
    check_name("workspace", workspace)
    return Store(ctx, tenant.id)


def view(store: Store, workspace: str, version: int | None = None, run: str | None = None) -> View:
    """The head, unless a version or a run is named. Version 0 is what came before the first."""
    if version is not None and run is not None:
        raise Invalid("Both a version and a run are named; give one of them.")
    with store.ctx.db.read() as tx:
        if run is not None:
            return _left_by(store, tx, run)
        if version == 0:
            return View(store, EMPTY, None)
        if version is not None:
            return View(store, numbered(tx, store.tenant_id, workspace, version).root, version)
        head = versions.head(tx, store.tenant_id, workspace)
    return View(store, head.root, head.number) if head else View(store, EMPTY, None)


def numbered(tx: Transaction, tenant_id: str, workspace: str, number: int) -> Version:
    if 0 < number <= MAX_VERSION and (
        found := versions.newest(tx, tenant_id=tenant_id, workspace=workspace, number=number)
    ):
        return found
    head = versions.head(tx, tenant_id, workspace)
    why = "was pruned" if head and 0 < number < head.number else "does not exist"
    raise NotFound(
        f"Version {number} of the workspace {workspace} {why}; `midwatch files log` lists the "
        "versions."
    )


def _left_by(store: Store, tx: Transaction, run_id: str) -> View:
    run = runs.named(tx, store.tenant_id, run_id)
    snapshot = snapshots.find(tx, run_id=run.id)
    if snapshot is None or snapshot.result is None:
        raise NotFound(
            f"Run {run.id} has left no files: it has not ended, its sandbox was lost, or they were "
            "pruned; `midwatch files log` lists the versions."
        )
    kept = run.status == Status.SUCCEEDED and not run.is_try
    committed = (kept and snapshot.accepted) or snapshot.synced
    # A try, or a run that waits at a gate, proposes only what its commit would keep.
    left = ((run.status in OPEN or run.is_try) and snapshot.accepted) or snapshot.result
    return View(store, left, run.version or snapshot.version, snapshot.given, committed)
