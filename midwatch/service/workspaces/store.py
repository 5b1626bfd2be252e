"""One tenant's storage, for the duration of one read or write."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from midwatch.model.errors import OverLimit, Unavailable
from midwatch.model.files.tree import Node
from midwatch.model.units import format_size, rounded_size
from midwatch.records import packs, storage_use
from midwatch.records.database import Transaction
from midwatch.service import disk
from midwatch.service.context import Context
from midwatch.storage.packs import ChunkLocation, Packs, written_at
from midwatch.storage.reader import Reader
from midwatch.storage.trees import StoredTrees
from midwatch.storage.writer import Writer

# Prune deletes a pack that is still unrecorded after twice this long.
MAX_WRITE_TIME = timedelta(hours=12)


class Store:
    """To write, use it as a context manager, which deletes the packs that were not recorded."""

    def __init__(self, ctx: Context, tenant_id: str, limit: int | None = None) -> None:
        self.ctx = ctx
        self.tenant_id = tenant_id
        self.quota = StorageQuota(ctx, tenant_id, limit)
        self._allowance = disk.Allowance(ctx.settings)
        self.packs = Packs(ctx.bucket, ctx.keyring.of(tenant_id), tenant_id)
        # These hold no reference to the store: a cycle would keep large trees in memory.
        self.writer = Writer(self.packs, partial(_locate, ctx), self.quota.check_early)
        self.reader = Reader(self.packs, partial(_locate_with_own, ctx, self.writer))
        self.trees = StoredTrees(self.reader, self.writer)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.writer.discard()

    def write_file(self, path: bytes, node: Node, content: Iterable[bytes]) -> Node:
        """Only content is refused at the disk reserve, so deleting and pruning still work there."""
        return self.writer.file(path, node, self._allowance.take(content))

    @contextmanager
    def recording(self) -> Iterator[Transaction]:
        """The transaction in which to refer to a new tree. It records the packs that hold it."""
        writer = self.writer
        writer.flush()
        with self.ctx.db.write(self.tenant_id) as tx:
            still_there = {location[0] for _, location in packs.locate(tx, writer.reused)}
            oldest = self.ctx.now() - MAX_WRITE_TIME
            if still_there != writer.reused or any(
                written_at(pack.id) < oldest for pack in writer.written
            ):
                raise Unavailable(
                    "A prune removed data that this write uses, so nothing changed; try again."
                )
            if writer.written:
                self.quota.check(tx, writer.size)
            for pack in writer.written:
                packs.add(tx, self.tenant_id, pack.id, pack.size, pack.locations)
            yield tx
            # A commit that raises may still have succeeded, so from here on keep the packs.
            writer.written.clear()


class StorageQuota:
    """Checks writes against the tier's storage limit."""

    def __init__(self, ctx: Context, tenant_id: str, limit: int | None) -> None:
        self._ctx, self._tenant_id = ctx, tenant_id
        self.limit = limit

    def check_early(self, adding: int) -> None:
        if self.limit is not None:
            with self._ctx.db.read() as tx:
                self.check(tx, adding)

    def check(self, tx: Transaction, adding: int) -> None:
        if self.limit is None:
            return
        if (stored := storage_use.stored_bytes(tx, self._tenant_id)) + adding > self.limit:
            raise OverLimit(
                f"These files would pass the tier's storage limit of {format_size(self.limit)}, "
                f"of which {rounded_size(stored)} is used, so they were not stored; delete files "
                "and run `midwatch files prune` (with --logs, for old logs too), or ask for a "
                "higher tier."
            )


def _locate(ctx: Context, chunks: Collection[bytes]) -> dict[bytes, tuple[str, ChunkLocation]]:
    with ctx.db.read() as tx:
        return {row[0]: (pack_id, ChunkLocation(*row)) for pack_id, row in packs.locate(tx, chunks)}


def _locate_with_own(
    ctx: Context, writer: Writer, chunks: Collection[bytes]
) -> dict[bytes, tuple[str, ChunkLocation]]:
    own = ((pack.id, location) for pack in writer.written for location in pack.locations)
    return _locate(ctx, chunks) | {s.chunk: (pack, s) for pack, s in own if s.chunk in chunks}
