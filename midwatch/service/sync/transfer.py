"""Copying a run's files into its sandbox and out of it. Both steps are safe to repeat."""

import time
from collections import Counter
from dataclasses import dataclass, replace

from midwatch.model.files import guardrails, paths
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.guest_changes import ChangeValidator, Rejections
from midwatch.model.files.merge import (
    describe_conflicts,
    is_bulk_delete,
    only_removes,
    verb,
)
from midwatch.model.files.scope import Scope, is_protected
from midwatch.model.files.tree import EMPTY, Change, Node, diff, is_folder, walk
from midwatch.model.runs.environment import EVENT_NAME
from midwatch.model.runs.run import Attempt
from midwatch.records import runs, snapshots, tasks, versions
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.records.snapshots import Snapshot
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.types import Unsupported
from midwatch.service import events
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.sync.checkout import Checkout, author_of
from midwatch.service.sync.results import MAX_NAMED, shortened
from midwatch.service.workspaces.store import Store


@dataclass(frozen=True)
class Changes:
    deleted: int
    bulk_delete: bool


def sync_in(ctx: Context, attempt: Attempt, sandbox: Sandbox) -> None:
    with ctx.db.write(attempt.tenant_id) as tx:
        run = runs.fence(tx, attempt)
        spec = tasks.spec_of(tx, run)
        snapshot = snapshots.find(tx, run_id=run.id, attempt=attempt.number) or _begin(tx, run)
        notes = {EVENT_NAME: events.load(ctx, tx, run)} if run.has_event else {}
    store, scope = Store(ctx, run.tenant_id), Scope(spec)
    seen = [
        (path, node)
        for path, node in walk(store.trees, snapshot.given)
        if scope.sees(path, folder=is_folder(node))
    ]
    if seen:
        sandbox.send_files("workspace", store.reader.files(seen))
    if spec.guardrails.files != "off":
        notes["files.txt"] = guardrails.index(seen)
    if notes:
        entries = (Entry(name.encode(), Kind.FILE, 0o444, 0, len(notes[name])) for name in notes)
        sandbox.send_files("notes", zip(entries, ([data] for data in notes.values()), strict=True))
    if run.learns:
        _make_write_folders(ctx, run, dict(seen), sandbox)
    guarded = (p for p, _ in seen if is_protected(p) and not is_protected(paths.split(p)[0]))
    sandbox.protect(list(guarded), scope.writable())


def sync_out(ctx: Context, attempt: Attempt, sandbox: Sandbox) -> Changes:
    """Store what the job left. The workspace stays as it is until the run settles."""
    checkout = Checkout.of(ctx, attempt)
    snapshot = checkout.snapshot
    if snapshot.result is None:
        with checkout.store as store:
            snapshot = _collect(checkout, sandbox)
            with store.recording() as tx:
                runs.fence(tx, attempt)
                snapshots.put(tx, snapshot)
                _audit_rejections(ctx, tx, snapshot)
    return Changes(snapshot.deleted, is_bulk_delete(snapshot.deleted, snapshot.given.files))


def _make_write_folders(
    ctx: Context, run: Run, present: dict[bytes, Node], sandbox: Sandbox
) -> None:
    """`try --learn` makes all writable, so the guest does not make the folders of `write`."""
    with ctx.db.read() as tx:
        declared = tasks.revision(tx, run.tenant_id, run.digest or "").spec
    absent = [
        (Entry(path, Kind.FOLDER, 0o755, time.time_ns()), ())
        for path in Scope(declared).folders_to_write()
        if path not in present
        and all(is_folder(present.get(parent, EMPTY)) for parent in paths.parents(path))
    ]
    sandbox.send_files("workspace", absent)


def _begin(tx: Transaction, run: Run) -> Snapshot:
    """Shares a transaction with the look-up, so that no prune can remove the version in between."""
    workspace = {"tenant_id": run.tenant_id, "workspace": run.workspace}
    chosen = run.base_version and versions.newest(tx, **workspace, number=run.base_version)
    start = chosen or versions.head(tx, **workspace)
    number, root = (start.number, start.root) if start else (None, EMPTY)
    snapshot = Snapshot(run.id, run.tenant_id, run.workspace, run.attempt, number, root, root)
    snapshots.put(tx, snapshot)
    return snapshot


def _collect(checkout: Checkout, sandbox: Sandbox) -> Snapshot:
    snapshot, store = checkout.snapshot, checkout.store
    ignore, warnings = checkout.ignore()
    validator = ChangeValidator(dict(walk(store.trees, snapshot.synced)), checkout.scope, ignore)
    for found in sandbox.list_files(checkout.tier.disk or paths.MAX_FILE_SIZE):
        if isinstance(found, Unsupported):
            validator.add_unsupported(found.path)
        else:
            validator.add_entry(found)
    changes = checkout.receive(sandbox, validator.changes())
    if only_removes(changes):
        store.quota.limit = None
    result, merged = checkout.apply(snapshot.synced, changes)
    paths.check_count(result.files + result.folders)
    deleted = _lost(changes)
    del changes

    verdict, accepted = checkout.verdict(result, sandbox), result
    if verdict.enforced:
        accepted = _without(checkout, result, verdict.enforced, validator.rejections)
    warnings += verdict.warnings + shortened([str(f) for f in verdict.flags], "flagged files")
    return replace(
        snapshot,
        result=result,
        accepted=accepted,
        conflicts=snapshot.conflicts | describe_conflicts(merged.conflicts),
        rejected=validator.rejections.listed,
        warnings=warnings + validator.rejections.warnings(),
        deleted=deleted,
    )


def _without(
    checkout: Checkout, result: Node, flags: list[guardrails.Flag], rejections: Rejections
) -> Node:
    """The result without the flagged files, except those that live sync has committed already."""
    changes = list(diff(checkout.store.trees, checkout.snapshot.synced, result))
    held = guardrails.held_back(flags, changes)
    for path, reason in held.items():
        rejections.add(path, reason)
    above = {folder for path in held for folder in paths.parents(path)}
    undone = (c for c in changes if c.path in held or (c.path in above and not c.after))
    return checkout.apply(result, [Change(path, new, old) for path, old, new in undone])[0]


def _lost(changes: list[Change]) -> int:
    """How many files these changes delete. One that only moved is not among them."""
    gone = Counter(c.before.sha256 for c in changes if c.before and verb(c) == "deleted")
    new = Counter(c.after.sha256 for c in changes if c.after and verb(c) == "added")
    return (gone - new).total()


def _audit_rejections(ctx: Context, tx: Transaction, snapshot: Snapshot) -> None:
    if snapshot.rejected:
        detail = {
            "workspace": snapshot.workspace,
            "count": len(snapshot.rejected),
            "paths": [f"{r['reason']} {r['path'][:200]}" for r in snapshot.rejected[:MAX_NAMED]],
        }
        actor = author_of(snapshot.run_id).actor
        audit_log.record(
            ctx, tx, snapshot.tenant_id, actor, "files.rejected", detail, snapshot.run_id
        )
