"""The attempts of each run."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from midwatch.model.runs.run import Attempt, Outcome
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import OutcomeJson, Time, metadata, run_column

attempts = sa.Table(
    "attempts",
    metadata,
    run_column(primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("host_id", sa.Text, nullable=False),
    sa.Column("sandbox_id", sa.Text, index=True),
    sa.Column("token_id", sa.Text),
    sa.Column("revoked", sa.Boolean, nullable=False, default=False),
    sa.Column("started_at", Time),
    sa.Column("seen_at", Time),
    sa.Column("ended_at", Time),
    sa.Column("held_since", Time),
    sa.Column("held_ms", sa.BigInteger, nullable=False, default=0),
    sa.Column("log_offset", sa.BigInteger, nullable=False, default=0),
    sa.Column("log_dropped", sa.BigInteger, nullable=False, default=0),
    sa.Column("outcome", OutcomeJson),
    sa.Column("steps", sa.JSON, nullable=False, default={}),
    sa.Column("placed_at", Time),
    sa.Column("statuses", sa.JSON),
)

_ATTEMPTS = sa.select(attempts).order_by(attempts.c.number)


@dataclass(frozen=True)
class AttemptRow:
    run_id: str
    number: int
    host_id: str
    sandbox_id: str | None
    token_id: str | None
    revoked: bool
    started_at: datetime | None  # When the job was told to start.
    seen_at: datetime | None  # When the host last saw it running.
    ended_at: datetime | None
    held_since: datetime | None  # Set while it is paused or waits at a gate.
    held_ms: int
    log_offset: int  # How much of its output has been stored or dropped.
    log_dropped: int
    outcome: Outcome | None
    steps: dict[str, list[str]]  # The start and end of each step, for the run's page.
    placed_at: datetime | None  # When it got its slot.
    statuses: dict[str, int] | None  # Of the requests that `expect` names.

    def worked(self, now: datetime) -> timedelta:
        """How long the job has had the sandbox, without the time in which it was held."""
        if self.started_at is None:
            return timedelta()
        until = min(time for time in (self.held_since, self.ended_at, now) if time)
        return max(timedelta(), until - self.started_at - timedelta(milliseconds=self.held_ms))


def insert(tx: Transaction, attempt: Attempt, host_id: str, now: datetime) -> None:
    key = {"run_id": attempt.run_id, "number": attempt.number}
    tx.execute(sa.insert(attempts), key | {"host_id": host_id, "placed_at": now})


def get(tx: Transaction, attempt: Attempt) -> AttemptRow:
    [row] = statements.select(tx, _ATTEMPTS, run_id=attempt.run_id, number=attempt.number)
    return AttemptRow(**row._asdict())


def of_run(tx: Transaction, run_id: str) -> list[AttemptRow]:
    return [AttemptRow(**row._asdict()) for row in statements.select(tx, _ATTEMPTS, run_id=run_id)]


def owning(tx: Transaction, sandbox_ids: Collection[str]) -> dict[str, Attempt]:
    """The attempt that each of these sandboxes was given to, if any."""
    query = sa.select(attempts.c.sandbox_id, runs.c.tenant_id, runs.c.id, attempts.c.number)
    rows = tx.execute(query.join_from(attempts, runs).where(attempts.c.sandbox_id.in_(sandbox_ids)))
    return {sandbox_id: Attempt(*attempt) for sandbox_id, *attempt in rows}


def update(tx: Transaction, attempt: Attempt, **values: Any) -> AttemptRow:
    row = statements.update(tx, attempts, values, run_id=attempt.run_id, number=attempt.number)
    return AttemptRow(**row._asdict())
