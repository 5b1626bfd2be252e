"""Live sync: commits a running job's closed files, and sends it other writers' changes."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace

import structlog

from midwatch.model.errors import Fenced, MidwatchError, OverLimit
from midwatch.model.files import paths, repository
from midwatch.model.files.entry import Kind
from midwatch.model.files.merge import describe_conflicts
from midwatch.model.files.scope import is_protected
from midwatch.model.files.tree import Change, Node, diff, is_folder
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.runs.run import Attempt
from midwatch.records import runs, snapshots, tasks, versions
from midwatch.records.database import Transaction
from midwatch.sandbox.guest import Sandbox
from midwatch.service.context import Context
from midwatch.service.sync.checkout import Checkout, author_of
from midwatch.service.workspaces.commit import HeadUpdate, advance

_log = structlog.get_logger()

_INTERVAL = 0.5  # Seconds between rounds, so that a burst of files makes one version.
_MAX_AUDITED = 200  # Later versions are in `files log`, but not in the audit log.
# A killed job leaves these behind. If committed, they would block or roll back the next run.
_LOCK_OR_JOURNAL = re.compile(rb"\.git/.*\.lock$|\.(?:db|sqlite3?)-journal$")


@contextmanager
def live(ctx: Context, attempt: Attempt, sandbox: Sandbox) -> Iterator[None]:
    """Keep the sandbox and the workspace in sync during the block, if the task asks for that."""
    with ctx.db.read() as tx:
        wanted = tasks.spec_of(tx, runs.fence(tx, attempt)).sync == "live"
    if not wanted:
        yield
        return
    sync = LiveSync(ctx, attempt, sandbox)
    thread = threading.Thread(target=copy_context().run, args=[sync.run], name="live", daemon=True)
    thread.start()
    try:
        yield
    finally:
        sync.stop.set()
        thread.join()


class LiveSync:
    """Best effort: `sync_out` scans everything at the end, and finds what this missed."""

    def __init__(self, ctx: Context, attempt: Attempt, sandbox: Sandbox) -> None:
        self.stop = threading.Event()
        self._ctx = ctx
        self._attempt = attempt
        self._sandbox = sandbox
        self._finished: set[bytes] = set()
        self._head_seen: int | None = None
        self._commits = 0

    def run(self) -> None:
        while not self.stop.is_set():
            try:
                self._follow()
            except (Fenced, OverLimit) as error:
                _log.info("live sync ended", error=str(error))
                return
            except MidwatchError as error:
                _log.warning("live sync failed", error=str(error))
                self.stop.wait(1)

    def _follow(self) -> None:
        due = 0.0
        for batch in self._sandbox.watch():
            if self.stop.is_set():
                return
            self._finished.update(batch)
            paths.check_count(len(self._finished))
            if time.monotonic() >= due:
                if self._finished:
                    self.commit(sorted(self._finished, key=paths.order))
                    self._finished.clear()
                self.pull()
                due = time.monotonic() + _INTERVAL

    def commit(self, finished: list[bytes]) -> None:
        """Commit these files and links. Anything that would remove one waits for the job's end."""
        checkout = Checkout.of(self._ctx, self._attempt)
        with checkout.store as store:
            snapshot = checkout.snapshot
            changes = list(self._read(checkout, finished))
            synced, _ = checkout.apply(snapshot.synced, changes)
            levels = checkout.spec.guardrails
            if "enforce" in (levels.files, levels.read_first):
                flags = checkout.verdict(synced, self._sandbox).enforced
                held = {flag.path for flag in flags}
                changes = [change for change in changes if change.path not in held]
                synced, _ = checkout.apply(snapshot.synced, changes)
            if synced == snapshot.synced:
                return
            paths.check_count(synced.files + synced.folders)

            def update_snapshot(tx: Transaction, update: HeadUpdate) -> None:
                runs.fence(tx, self._attempt)
                conflicts = snapshot.conflicts | describe_conflicts(update.merged.conflicts)
                snapshots.put(tx, replace(snapshot, synced=synced, conflicts=conflicts))

            author = replace(author_of(snapshot.run_id), audited=self._commits < _MAX_AUDITED)
            advance(store, snapshot.workspace, author, lambda _: changes, update_snapshot)
            self._commits += 1

    def pull(self) -> None:
        """Give the job what others have committed, wherever it has not made changes of its own."""
        with self._ctx.db.read() as tx:
            run = runs.fence(tx, self._attempt)
            newest = versions.head(tx, run.tenant_id, run.workspace)
        if newest is None or newest.number == self._head_seen:
            return
        checkout = Checkout.of(self._ctx, self._attempt)
        with checkout.store as store:
            store.quota.limit = None
            snapshot = checkout.snapshot
            if applied := self._deliver(checkout, newest.root):
                given = TreeEditor(store.trees, snapshot.given)
                as_given = [Change(path, given.get(path), after) for path, _, after in applied]
                snapshot = replace(
                    snapshot,
                    given=checkout.apply(snapshot.given, as_given)[0],
                    synced=checkout.apply(snapshot.synced, applied)[0],
                )
                with store.recording() as tx:
                    runs.fence(tx, self._attempt)
                    if not versions.newest(
                        tx, tenant_id=run.tenant_id, workspace=run.workspace, number=newest.number
                    ):
                        return  # It was pruned meanwhile; the next round takes its successor.
                    snapshots.put(tx, snapshot)
        self._head_seen = newest.number

    def _read(self, checkout: Checkout, finished: list[bytes]) -> Iterator[Change]:
        scope, (ignore, _) = checkout.scope, checkout.ignore()
        synced = TreeEditor(checkout.store.trees, checkout.snapshot.synced)

        def may_commit(path: bytes) -> bool:
            above = (synced.get(folder) for folder in paths.parents(path))
            return (
                not paths.invalid_reason(path)
                and not scope.refusal(path)
                and not ignore.covers(path, folder=False)
                and not _LOCK_OR_JOURNAL.search(path)
                and not repository.root_of(path)  # It merges as one unit, at the job's end.
                and all(node is None or is_folder(node) for node in above)
                and not is_folder(synced.get(path))
                and (
                    synced.get(path) is None
                    or scope.sees(path, folder=False)
                    or scope.may_replace_unseen(path)
                )
            )

        unread = Node(Kind.FILE)
        asked = [Change(path, synced.get(path), unread) for path in finished if may_commit(path)]
        for change in checkout.receive(self._sandbox, asked):
            if not is_folder(change.after):
                yield change

    def _deliver(self, checkout: Checkout, root: Node) -> list[Change]:
        """Return the changes that the guest applied. It skips files that the job has changed."""
        store, sandbox = checkout.store, self._sandbox
        conflicts = checkout.snapshot.conflicts
        applied, incoming = [], {}
        for change in diff(store.trees, checkout.snapshot.synced, root):
            path, before, after = change
            if not checkout.scope.sees(path, folder=is_folder(after)) or repository.root_of(path):
                continue
            # If the job got the other side of a conflict, its next write would overwrite it.
            if any(paths.to_text(p) in conflicts for p in (path, *paths.parents(path))):
                continue
            if after and (before is None or (before.kind is Kind.FILE and not is_folder(after))):
                incoming[path] = change
            elif before and before.kind is Kind.FILE and sandbox.remove_file(path, before.sha256):
                applied.append(Change(path, before, None))
                if after:
                    incoming[path] = Change(path, None, after)
        nodes = [(path, after) for path, _, after in incoming.values() if after]
        if any(is_protected(path) for path, _ in nodes):
            self.stop.wait(FRESHNESS)  # Wait until the leak check has loaded their values.
        for entry, content in store.reader.files(nodes):
            if self.stop.is_set():
                break
            before = incoming[entry.path].before
            if sandbox.replace_file(entry, content, before.sha256 if before else None):
                applied.append(incoming[entry.path])
        return applied
