"""What a run's files add to its workspace and to its record when it settles."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from midwatch.model.errors import MidwatchError
from midwatch.model.files.ignore import IGNORE_FILE
from midwatch.model.files.merge import ChangeCounts, describe_conflicts, merge
from midwatch.model.files.tree import Change, Node, diff, find, same_content
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.runs.run import RunFiles, no_files
from midwatch.records import snapshots
from midwatch.records.runs import Run
from midwatch.records.snapshots import Snapshot
from midwatch.service.sync.checkout import author_of
from midwatch.service.workspaces import commit
from midwatch.service.workspaces.commit import PendingCommit
from midwatch.service.workspaces.store import Store

MAX_NAMED = 50  # Warnings of one kind in a record, and paths in an audit entry.
_MAX_CONFLICTS = 300  # The record has to fit in one Temporal payload.


@dataclass(frozen=True)
class FileResults:
    summary: RunFiles = field(default_factory=no_files)
    warnings: list[str] = field(default_factory=list)
    pending: PendingCommit | None = None


def to_keep(store: Store, run: Run) -> FileResults:
    """Prepare the commit of a run that succeeded."""
    if (snapshot := _snapshot(store, run)) is None:
        return FileResults()
    if run.is_try:
        return _proposed(store, snapshot)
    return _prepare(store, snapshot, snapshot.accepted or _without_scratch(store, snapshot))


def to_discard(store: Store, run: Run) -> FileResults:
    """For any other run. Only live sync has left something to tidy, and that may fail."""
    if (snapshot := _snapshot(store, run)) is None:
        return FileResults()
    if snapshot.synced == snapshot.given:
        return _describe(snapshot)
    try:
        return _prepare(store, snapshot, _without_scratch(store, snapshot))
    except MidwatchError as error:
        return _describe(snapshot, [f"The files that live sync committed are not counted: {error}"])


def shortened(warnings: list[str], what: str) -> list[str]:
    more = len(warnings) - MAX_NAMED
    return warnings[:MAX_NAMED] + [f"There are {more} more {what}."] * (more > 0)


def _snapshot(store: Store, run: Run) -> Snapshot | None:
    with store.ctx.db.read() as tx:
        return snapshots.find(tx, run_id=run.id, attempt=run.attempt)


def _prepare(store: Store, snapshot: Snapshot, final: Node) -> FileResults:
    changes = list(diff(store.trees, snapshot.synced, final))
    is_live = snapshot.given != snapshot.synced
    since_start = diff(store.trees, snapshot.given, final) if is_live else changes
    counts = ChangeCounts.of(since_start).counts
    warnings = _ignore_warnings(store, snapshot.given, final)
    author = author_of(snapshot.run_id)
    pending = commit.prepare(store, snapshot.workspace, author, lambda _: changes)
    store.writer.flush()
    return _counted(_describe(snapshot, warnings, pending), counts)


def _proposed(store: Store, snapshot: Snapshot) -> FileResults:
    """What a try would have committed."""
    changes = diff(store.trees, snapshot.given, snapshot.accepted or snapshot.given)
    return _counted(_describe(snapshot), ChangeCounts.of(changes).counts)


def _counted(results: FileResults, counts: Counter[str]) -> FileResults:
    results.summary.update(
        {"added": counts["added"], "changed": counts["changed"], "deleted": counts["deleted"]}
    )
    return results


def _describe(
    snapshot: Snapshot, warnings: Sequence[str] = (), pending: PendingCommit | None = None
) -> FileResults:
    merged = describe_conflicts(pending.update.merged.conflicts) if pending else {}
    conflicts = dict(sorted((snapshot.conflicts | merged).items()))
    summary = no_files()
    summary.update({"conflicts": list(conflicts)[:_MAX_CONFLICTS], "rejected": snapshot.rejected})
    of_conflicts = shortened(list(conflicts.values()), "conflicts")
    return FileResults(summary, [*of_conflicts, *warnings, *snapshot.warnings], pending)


def _without_scratch(store: Store, snapshot: Snapshot) -> Node:
    """What live sync committed, less the files that the job itself made and then removed."""
    if snapshot.result is None or snapshot.synced == snapshot.given:
        return snapshot.synced
    left = TreeEditor(store.trees, snapshot.result)
    scratch = [
        Change(path, made, None)
        for path, before, made in diff(store.trees, snapshot.given, snapshot.synced)
        if not before and not left.get(path)
    ]
    editor = TreeEditor(store.trees, snapshot.synced)
    return editor.save() if merge(editor, scratch, snapshot.run_id).changes.any else snapshot.synced


def _ignore_warnings(store: Store, given: Node, final: Node) -> list[str]:
    before, after = (find(store.trees, root, IGNORE_FILE) for root in (given, final))
    if same_content(before, after):
        return []
    return [
        "The job changed .midwatchignore, which decides what later runs and pushes leave out; "
        "check it with `midwatch files log .midwatchignore`."
    ]
