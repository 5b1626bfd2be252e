"""Where the segments of each run's log are."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from midwatch.model.runs.run import OPEN
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import metadata, run_column

log_segments = sa.Table(
    "log_segments",
    metadata,
    run_column(primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),
    sa.Column("end", sa.BigInteger, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("blob", sa.Text, nullable=False),
)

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
