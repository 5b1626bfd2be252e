"""Undoing a run: a new version that reverts its changes, and no others."""

from itertools import chain

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict, NotFound
from midwatch.model.files import paths
from midwatch.model.files.tree import EMPTY, Change, Node, diff
from midwatch.model.files.types import Pushed
from midwatch.model.files.undo import combined, reversal
from midwatch.model.files.version import Version
from midwatch.model.runs.run import OPEN
from midwatch.records import runs, versions
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.workspaces.commit import Author, HeadUpdate, advance
from midwatch.service.workspaces.edits import pushed
from midwatch.service.workspaces.store import Store


def undo(ctx: Context, caller: Caller, tenant_name: str, run_id: str) -> Pushed:
    """A path that was changed again after the run stays as it is, and is listed in `conflicts`."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    with ctx.db.read() as tx:
        run = runs.named(tx, tenant.id, run_id)
        steps = _commits(tx, run)
    with Store(ctx, tenant.id) as store:
        made = combined(chain(*(diff(store.trees, old, new.root) for old, new in steps)))
        clashes: list[bytes] = []
        head_before = EMPTY

        def changes(head: Node) -> list[Change]:
            nonlocal clashes, head_before
            head_before = head
            reverting, clashes = reversal(store.trees, head, made)
            return reverting

        def finish(tx: Transaction, update: HeadUpdate) -> Pushed:
            _commits(tx, run)  # A prune may have removed them meanwhile.
            result = pushed(store, update)
            for name in map(paths.to_text, clashes):
                result["conflicts"].append(name)
                result["warnings"].append(_describe_clash(name, steps[0][1].number - 1))
            if update.head and update.head.root != head_before:
                detail = {"version": update.head.number, "clashes": len(clashes)}
                audit_log.record(ctx, tx, tenant.id, caller.actor, "run.undone", detail, run.id)
            return result

        return advance(store, run.workspace, Author(caller.actor, "undo"), changes, finish)


def _commits(tx: Transaction, run: Run) -> list[tuple[Node, Version]]:
    """Each version that the run made, oldest first, with the tree before it."""
    if run.status in OPEN:
        raise Conflict(f"Run {run.id} is not over; wait for its end, or cancel it first.")
    made = versions.where(tx, run_id=run.id)[::-1]
    if not (made or run.version):
        raise Conflict(f"Run {run.id} committed no file, so there is nothing to undo.")
    place = {"tenant_id": run.tenant_id, "workspace": run.workspace}
    steps = []
    for version in made:
        parent = versions.newest(tx, **place, number=version.number - 1)
        if parent or version.number == 1:
            steps.append((parent.root if parent else EMPTY, version))
    if not made or len(steps) < len(made):
        raise NotFound(
            f"The version before run {run.id} was pruned, so it cannot be undone; "
            "`midwatch files log` lists the versions that are left."
        )
    return steps


def _describe_clash(name: str, before: int) -> str:
    where = f"; version {before} is from before the run" if before else ""
    return f"{name} was changed again after the run, so it stays as it is{where}."
