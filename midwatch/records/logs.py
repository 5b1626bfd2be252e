"""Where the segments of each run's log and transcript are, and how much each tenant has."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from datetime import datetime

import sqlalchemy as sa

from midwatch.model.runs.run import OPEN
from midwatch.records import notifications, statements, unused_blobs
from midwatch.records.database import Transaction, upsert
from midwatch.records.runs import runs
from midwatch.records.schema import metadata, run_column, tenant_column


def _segment_table(name: str) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        run_column(primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("end", sa.BigInteger, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("blob", sa.Text, nullable=False),
    )


log_segments = _segment_table("log_segments")
transcript_segments = _segment_table("transcript_segments")
_TABLES = (log_segments, transcript_segments)  # They are counted, backed up and removed together.

# The sum of the segments' lengths. The storage limit is checked too often to add them up.
log_totals = sa.Table(
    "log_totals",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
)

_OWNERS = sa.select(runs.c.tenant_id)
_NEWEST_FIRST = {table: sa.select(table).order_by(table.c.start.desc()) for table in _TABLES}
_SIZE = (
    _NEWEST_FIRST[log_segments]
    .with_only_columns(log_segments.c.end)
    .where(log_segments.c.run_id == runs.c.id)
)
_SIZES = sa.select(runs.c.id, runs.c.status, _SIZE.limit(1).scalar_subquery().label("size"))


@dataclass(frozen=True)
class Segment:
    run_id: str
    start: int  # Offsets in the run's whole log, across all its attempts.
    end: int
    attempt: int
    blob: str


def add(tx: Transaction, segment: Segment, table: sa.Table = log_segments) -> None:
    tx.execute(sa.insert(table), asdict(segment))
    [owner] = statements.select(tx, _OWNERS, id=segment.run_id)
    _add_to_total(tx, owner.tenant_id, segment.end - segment.start)


def stored_bytes(tx: Transaction, tenant_id: str) -> int:
    return tx.scalar(sa.select(log_totals.c.size).filter_by(tenant_id=tenant_id)) or 0


def bytes_since(tx: Transaction, tenant_id: str, since: datetime) -> int:
    """The output of the runs that have ended since then."""
    ended = (runs.c.tenant_id == tenant_id, runs.c.finished_at >= since)
    sums = (sa.select(sa.func.sum(t.c.end - t.c.start)).join(runs).where(*ended) for t in _TABLES)
    return sum(int(tx.scalar(query) or 0) for query in sums)


def last(tx: Transaction, run_id: str, table: sa.Table = log_segments) -> Segment | None:
    row = statements.first(tx, _NEWEST_FIRST[table], run_id=run_id)
    return Segment(**row._asdict()) if row else None


def sizes_of_open(tx: Transaction, run_ids: Iterable[str]) -> dict[str, int]:
    """The size of the log of each of these runs that is not over."""
    rows = statements.among(tx, _SIZES, runs.c.id, run_ids)
    return {run_id: size or 0 for run_id, status, size in rows if status in OPEN}


def blobs(tx: Transaction, tenant_id: str) -> Iterable[str]:
    for table in _TABLES:
        yield from tx.scalars(sa.select(table.c.blob).join(runs).filter_by(tenant_id=tenant_id))


def newest(tx: Transaction, run_id: str, limit: int) -> list[Segment]:
    """The last segments, oldest first."""
    rows = tx.execute(_NEWEST_FIRST[log_segments].filter_by(run_id=run_id).limit(limit))
    return [Segment(**row._asdict()) for row in rows][::-1]


def reaching_past(
    tx: Transaction, run_id: str, offset: int, limit: int, table: sa.Table = log_segments
) -> list[Segment]:
    query = sa.select(table).where(table.c.run_id == run_id, table.c.end > offset)
    rows = tx.execute(query.order_by(table.c.start).limit(limit))
    return [Segment(**row._asdict()) for row in rows]


def of_runs_ended_before(
    tx: Transaction, tenant_id: str, workspace: str | None, cutoff: datetime
) -> list[str]:
    """The runs that ended before the cutoff and have a log, in one workspace or in all."""
    has_log = sa.or_(*(sa.exists().where(table.c.run_id == runs.c.id) for table in _TABLES))
    query = sa.select(runs.c.id).filter_by(tenant_id=tenant_id)
    query = query.where(runs.c.id.not_in(notifications.runs_with_unsent_results(tenant_id)))
    if workspace:
        query = query.filter_by(workspace=workspace)
    return list(tx.scalars(query.where(runs.c.finished_at < cutoff, has_log)))


def remove_some(tx: Transaction, tenant_id: str, run_ids: Collection[str], limit: int) -> bool:
    """Remove up to `limit` segments of these runs. Returns whether that was all of them."""
    removed: list[Segment] = []
    for table in _TABLES:
        theirs = table.c.run_id.in_(run_ids)
        some = sa.select(table.c.blob).where(theirs).limit(limit - len(removed))
        removal = sa.delete(table).where(theirs, table.c.blob.in_(some))
        removed += [Segment(*row) for row in tx.execute(removal.returning(table))]
    unused_blobs.add(tx, tenant_id, [segment.blob for segment in removed])
    _add_to_total(tx, tenant_id, -sum(segment.end - segment.start for segment in removed))
    return len(removed) < limit


def _add_to_total(tx: Transaction, tenant_id: str, size: int) -> None:
    insert = upsert(tx, log_totals).values(tenant_id=tenant_id, size=size)
    raised = {"size": log_totals.c.size + size}
    tx.execute(insert.on_conflict_do_update(index_elements=log_totals.primary_key, set_=raised))
