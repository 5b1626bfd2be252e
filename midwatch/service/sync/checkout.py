"""An attempt's copy of its workspace, and the rules that hold for it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from midwatch.model.billing.tiers import Tier
from midwatch.model.errors import Conflict, Invalid, OverLimit
from midwatch.model.files import guardrails, ignore, paths, read_first
from midwatch.model.files.entry import Kind
from midwatch.model.files.ignore import Ignore
from midwatch.model.files.merge import MergeResult, merge
from midwatch.model.files.scope import Scope
from midwatch.model.files.tree import Change, Node, diff, find, is_folder, same_content, walk
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.runs.run import Attempt
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_size
from midwatch.records import runs, snapshots, tasks
from midwatch.records.snapshots import Snapshot
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.transfer import Files
from midwatch.sandbox.types import FileChanged
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.workspaces.commit import Author
from midwatch.service.workspaces.store import Store


def author_of(run_id: str) -> Author:
    return Author(f"run:{run_id}", "run", run_id)


class Verdict(NamedTuple):
    """What the guardrails say about a job's files."""

    flags: list[guardrails.Flag]
    enforced: list[guardrails.Flag]  # These files stay out of the head.
    warnings: list[str]  # About the check itself.


@dataclass(frozen=True)
class Checkout:
    store: Store
    spec: TaskSpec
    scope: Scope
    tier: Tier
    snapshot: Snapshot

    @classmethod
    def of(cls, ctx: Context, attempt: Attempt) -> "Checkout":
        with ctx.db.read() as tx:
            run = runs.fence(tx, attempt)
            spec = tasks.spec_of(tx, run)
            snapshot = snapshots.find(tx, run_id=run.id, attempt=attempt.number)
        if snapshot is None or run.tier is None:
            raise Conflict(f"Run {run.id} was never given its files; start a new run.")
        tier = tiers.tier_named(ctx, run.tier)
        return cls(Store(ctx, run.tenant_id, tier.storage), spec, Scope(spec), tier, snapshot)

    def ignore(self) -> tuple[Ignore, list[str]]:
        """The ignore rules from the run's start, not any that the job wrote, and any warning."""
        node = find(self.store.trees, self.snapshot.given, ignore.IGNORE_FILE)
        if node is None or node.kind is not Kind.FILE:
            return Ignore(), []
        try:
            return Ignore(next(self.store.reader.content(node), b"")), []
        except Invalid as error:
            return Ignore(), [str(error)]

    def receive(self, sandbox: Files, changes: list[Change]) -> list[Change]:
        """Store the content of these changes. A file that changes while read is skipped."""
        wanted: dict[bytes, Change] = {}
        received = []
        for change in changes:
            _, before, after = change
            if after is None or after.kind is not Kind.FILE:
                received.append(change)
            elif before and same_content(before, after):
                kept = replace(before, mode=after.mode, mtime_ns=after.mtime_ns)
                received.append(change._replace(after=kept))
            else:
                wanted[change.path] = change
        changes.clear()  # With many files, a second list of them is much of a worker's memory.
        size = 0
        for entry, content in sandbox.read_files(list(wanted)):
            self._check_size(size := size + entry.size)
            paths.check_size(entry.path, entry.size)
            node = Node.of(entry)
            with suppress(FileChanged):
                if entry.kind is Kind.FILE:
                    node = self.store.write_file(entry.path, node, content)
                received.append(wanted.pop(entry.path)._replace(after=node))
        return received

    def apply(self, root: Node, changes: Iterable[Change]) -> tuple[Node, MergeResult]:
        editor = TreeEditor(self.store.trees, root)
        merged = merge(editor, changes, self.snapshot.run_id)
        return (editor.save() if merged.changes.any else root), merged

    def verdict(self, result: Node, sandbox: Sandbox) -> Verdict:
        levels, added = self.spec.guardrails, self._flag_added(result)
        enforced = added if levels.files == "enforce" else []
        if levels.read_first == "off":
            return Verdict(added, enforced, [])
        reads = sandbox.reads()
        replaced = self._flag_replaced(result, reads) if reads else []
        if levels.read_first == "enforce" and reads and reads.complete:
            enforced = enforced + replaced
        return Verdict(added + replaced, enforced, read_first.warnings(reads))

    def _flag_replaced(self, result: Node, reads: read_first.Reads) -> list[guardrails.Flag]:
        trees, given = self.store.trees, self.snapshot.given
        changes = list(diff(trees, given, result))
        if not any(before and after for _, before, after in changes):
            return []
        seen = {p: n for p, n in walk(trees, given) if self.scope.sees(p, folder=is_folder(n))}
        return read_first.review(changes, seen, reads)

    def _flag_added(self, result: Node) -> list[guardrails.Flag]:
        if self.spec.guardrails.files == "off":
            return []
        trees, given = self.store.trees, self.snapshot.given
        new, gone = {}, set()
        for path, before, after in diff(trees, given, result):
            if after and not before:
                new[path] = after
            elif before and not after:
                gone.add(before.sha256)
        if not new:
            return []
        old = {
            path: node
            for path, node in walk(trees, result)
            if path not in new and self.scope.sees(path, folder=is_folder(node))
        }
        now = self.store.ctx.now().astimezone(ZoneInfo(self.spec.timezone or "UTC"))
        flags = guardrails.review(new, old, now, self._read)
        # A file that was only moved is not a new duplicate.
        return [f for f in flags if f.reason != "duplicate" or new[f.path].sha256 not in gone]

    def _read(self, nodes: list[Node]) -> list[bytes]:
        self.store.writer.flush()
        files = self.store.reader.files([(b"", node) for node in nodes])
        return [b"".join(content) for _, content in files]

    def _check_size(self, size: int) -> None:
        # A sparse file costs the job no disk, and could keep the host reading for ever.
        if self.tier.disk is not None and size > self.tier.disk:
            raise OverLimit(
                f"The job's changed files are larger than the tier's disk limit of "
                f"{format_size(self.tier.disk)}; write less, or list them in .midwatchignore."
            )
