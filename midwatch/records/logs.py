"""Where the segments of each run's log are, and how much output each tenant has stored."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from datetime import datetime

import sqlalchemy as sa

from midwatch.model.runs.run import OPEN
from midwatch.records import statements, unused_blobs
from midwatch.records.database import Transaction, upsert
from midwatch.records.runs import runs
from midwatch.records.schema import metadata, run_column, tenant_column

log_segments = sa.Table(
    "log_segments",
    metadata,
    run_column(primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),
    sa.Column("end", sa.BigInteger, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("blob", sa.Text, nullable=False),
)

# The sum of the segments' lengths. The storage limit is checked too often to add them up.
log_totals = sa.Table(
    "log_totals",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
)

_OWNERS = sa.select(runs.c.tenant_id)
_NEWEST_FIRST = sa.select(log_segments).order_by(log_segments.c.start.desc())
_SIZE = _NEWEST_FIRST.with_only_columns(log_segments.c.end).where(
    log_segments.c.run_id == runs.c.id
)
_SIZES = sa.select(runs.c.id, runs.c.status, _SIZE.limit(1).scalar_subquery().label("size"))


@dataclass(frozen=True)
class Segment:
    run_id: str
    start: int  # Offsets in the run's whole log, across all its attempts.
    end: int
    attempt: int
    blob: str


def add(tx: Transaction, segment: Segment) -> None:
    tx.execute(sa.insert(log_segments), asdict(segment))
    [owner] = statements.select(tx, _OWNERS, id=segment.run_id)
    _add_to_total(tx, owner.tenant_id, segment.end - segment.start)


def stored_bytes(tx: Transaction, tenant_id: str) -> int:
    return tx.scalar(sa.select(log_totals.c.size).filter_by(tenant_id=tenant_id)) or 0


def bytes_since(tx: Transaction, tenant_id: str, since: datetime) -> int:
    """The output of the runs that have ended since then."""
    query = sa.select(sa.func.sum(log_segments.c.end - log_segments.c.start)).join(runs)
    return int(
        tx.scalar(query.filter_by(tenant_id=tenant_id).where(runs.c.finished_at >= since)) or 0
    )


def last(tx: Transaction, run_id: str) -> Segment | None:
    row = statements.first(tx, _NEWEST_FIRST, run_id=run_id)
    return Segment(**row._asdict()) if row else None


def sizes_of_open(tx: Transaction, run_ids: Iterable[str]) -> dict[str, int]:
    """The size of the log of each of these runs that is not over."""
    rows = statements.among(tx, _SIZES, runs.c.id, run_ids)
    return {run_id: size or 0 for run_id, status, size in rows if status in OPEN}


def blobs(tx: Transaction, tenant_id: str) -> Iterable[str]:
    return tx.scalars(sa.select(log_segments.c.blob).join(runs).filter_by(tenant_id=tenant_id))


def newest(tx: Transaction, run_id: str, limit: int) -> list[Segment]:
    """The last segments, oldest first."""
    rows = tx.execute(_NEWEST_FIRST.filter_by(run_id=run_id).limit(limit))
    return [Segment(**row._asdict()) for row in rows][::-1]


def reaching_past(tx: Transaction, run_id: str, offset: int, limit: int) -> list[Segment]:
    query = sa.select(log_segments).where(
        log_segments.c.run_id == run_id, log_segments.c.end > offset
    )
    rows = tx.execute(query.order_by(log_segments.c.start).limit(limit))
    return [Segment(**row._asdict()) for row in rows]


def of_runs_ended_before(
    tx: Transaction, tenant_id: str, workspace: str | None, cutoff: datetime
) -> list[str]:
    """The runs that ended before the cutoff and have a log, in one workspace or in all."""
    has_log = sa.exists().where(log_segments.c.run_id == runs.c.id)
    query = sa.select(runs.c.id).filter_by(tenant_id=tenant_id)
    if workspace:
        query = query.filter_by(workspace=workspace)
    return list(tx.scalars(query.where(runs.c.finished_at < cutoff, has_log)))


def remove_some(tx: Transaction, tenant_id: str, run_ids: Collection[str], limit: int) -> bool:
    """Remove up to `limit` segments of these runs. Returns whether that was all of them."""
    theirs = log_segments.c.run_id.in_(run_ids)
    some = sa.select(log_segments.c.blob).where(theirs).limit(limit)
    removal = sa.delete(log_segments).where(theirs, log_segments.c.blob.in_(some))
    removed = [Segment(*row) for row in tx.execute(removal.returning(log_segments))]
    unused_blobs.add(tx, tenant_id, [segment.blob for segment in removed])
    _add_to_total(tx, tenant_id, -sum(segment.end - segment.start for segment in removed))
    return len(removed) < limit


def _add_to_total(tx: Transaction, tenant_id: str, size: int) -> None:
    insert = upsert(tx, log_totals).values(tenant_id=tenant_id, size=size)
    raised = {"size": log_totals.c.size + size}
    tx.execute(insert.on_conflict_do_update(index_elements=log_totals.primary_key, set_=raised))
