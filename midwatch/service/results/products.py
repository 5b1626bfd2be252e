"""The files, requests and output of an attempt that has ended, as its host saw them."""

from functools import cached_property

from midwatch.model.files.entry import Kind
from midwatch.model.files.merge import ChangeCounts
from midwatch.model.files.tree import EMPTY, Change, Node, diff, walk
from midwatch.model.runs import expectations
from midwatch.model.runs.deliveries import MAX_TEXT, plain
from midwatch.model.task import Expect
from midwatch.records import attempts, snapshots
from midwatch.records.runs import Run
from midwatch.records.snapshots import Snapshot
from midwatch.service import logs
from midwatch.service.workspaces.store import Store


class Products:
    """Each part is read from storage only when it is needed."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store, self.run = store, run

    @cached_property
    def tree(self) -> Node:
        """What the job left, without what was rejected or held back."""
        return (self._snapshot and self._snapshot.accepted) or self._given

    @cached_property
    def changes(self) -> list[Change]:
        return list(diff(self.store.trees, self._given, self.tree))

    @cached_property
    def summary(self) -> str | None:
        """The changes in a few words, if there are any."""
        changes = ChangeCounts.of(self.changes)
        counts = ", ".join(f"{count} {verb}" for verb, count in sorted(changes.counts.items()))
        if not counts:
            return "changes to folders" if changes.any else None
        more = ", ..." if changes.counts.total() > len(changes.sample()) else ""
        return f"{counts} ({', '.join(changes.sample())}{more})"

    @cached_property
    def written(self) -> dict[bytes, Node]:
        return expectations.written_files(self.changes)

    @cached_property
    def files(self) -> dict[bytes, Node]:
        found = walk(self.store.trees, self.tree)
        return {path: node for path, node in found if node.kind is Kind.FILE}

    @cached_property
    def stdout(self) -> str:
        """Its end, if it is too long for a message."""
        end, size = b"", 0
        for stream, data in logs.output_of(self.store.ctx, self.run.current):
            if stream == logs.STDOUT:
                end, size = (end + data)[-MAX_TEXT:], size + len(data)
        return "..." * (size > MAX_TEXT) + plain(end.decode(errors="replace"))

    def unmet(self, expect: Expect) -> list[str]:
        """A sentence for each expectation that does not hold."""
        ctx, unmet = self.store.ctx, list[str]()
        if expect.changed:
            unmet += expectations.unmet_changes(expect.changed, self.written)
        if expect.requests:
            with ctx.db.read() as tx:
                statuses = attempts.get(tx, self.run.current).statuses or {}
            unmet += expectations.unmet_requests(expect.requests, statuses)
        if expect.output is not None:
            output = (data for _, data in logs.output_of(ctx, self.run.current))
            unmet += expectations.unmet_output(expect.output, output)
        return unmet

    @property
    def _given(self) -> Node:
        return self._snapshot.given if self._snapshot else EMPTY

    @cached_property
    def _snapshot(self) -> Snapshot | None:
        with self.store.ctx.db.read() as tx:
            return snapshots.find(tx, run_id=self.run.id, attempt=self.run.attempt)
