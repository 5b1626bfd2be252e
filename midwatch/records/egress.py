"""The gateway's rows for each run: its denials, and state that must survive a worker restart."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from midwatch.model.network.egress_log import MAX_KINDS, OTHERS, Denial, DenialKind
from midwatch.records import statements
from midwatch.records.database import Transaction, upsert
from midwatch.records.runs import NOT_A_TRY, Run, runs
from midwatch.records.schema import metadata, run_column

run_egress = sa.Table(
    "run_egress",
    metadata,
    run_column(primary_key=True),
    sa.Column("narrowed", sa.JSON, nullable=False, default=[]),
    sa.Column("entries", sa.JSON, nullable=False, default={}),
    sa.Column("summary", sa.JSON, nullable=False, default={}),
    sa.Column("sent", sa.BigInteger, nullable=False, default=0),
    sa.Column("upload_told", sa.Boolean, nullable=False, default=False),
    sa.Column("over_budget", sa.Text),
)

denials = sa.Table(
    "denials",
    metadata,
    run_column(primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("request", sa.Text, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("allow", sa.Text),
    sa.Column("count", sa.BigInteger, nullable=False),
)

_EGRESS = sa.select(run_egress)


@dataclass(frozen=True)
class RunEgress:
    run_id: str
    narrowed: list[int] = field(default_factory=list)  # Entries of the task's `narrow` in force.
    entries: dict[str, int] = field(default_factory=dict)  # In the audit log, by outcome.
    summary: dict[str, int] = field(default_factory=dict)  # Not in the audit log yet.
    sent: int = 0
    upload_told: bool = False
    over_budget: str | None = None  # Why a model call was refused, if a spending limit did that.


def get(tx: Transaction, run_id: str) -> RunEgress:
    row = statements.first(tx, _EGRESS, run_id=run_id)
    return RunEgress(**row._asdict()) if row else RunEgress(run_id)


def put(tx: Transaction, run_id: str, **values: Any) -> None:
    statements.put(tx, run_egress, run_id=run_id, **values)


def sent_before(tx: Transaction, run: Run, limit: int = 10) -> list[int]:
    """How much each of the task's last runs sent."""
    query = (
        sa.select(run_egress.c.sent)
        .join(runs)
        .where(runs.c.tenant_id == run.tenant_id, runs.c.task == run.task, runs.c.id != run.id)
        .where(NOT_A_TRY)
        .order_by(runs.c.queued_at.desc())
    )
    return list(tx.scalars(query.limit(limit)))


def add_denials(tx: Transaction, run_id: str, counts: Mapping[DenialKind, int]) -> None:
    """Add to the counts. After MAX_KINDS distinct denials, new ones are grouped by reason."""
    rows = tx.execute(sa.select(denials).where(denials.c.run_id == run_id))
    numbers = {DenialKind(row.request, row.reason, row.allow): row.number for row in rows}
    new = upsert(tx, denials)
    raised = {"count": denials.c["count"] + new.excluded["count"]}
    for kind, count in counts.items():
        if kind not in numbers and len(numbers) >= MAX_KINDS:
            kind = DenialKind(OTHERS, kind.reason, None)
        number = numbers.setdefault(kind, len(numbers))
        tx.execute(
            new.on_conflict_do_update(index_elements=denials.primary_key, set_=raised),
            {"run_id": run_id, "number": number, "count": count, **kind._asdict()},
        )


def denials_of(tx: Transaction, run_id: str) -> list[Denial]:
    query = sa.select(denials).where(denials.c.run_id == run_id).order_by(denials.c.number)
    return [
        Denial(request=row["request"], reason=row["reason"], count=row["count"], allow=row["allow"])
        for row in tx.execute(query).mappings()
    ]
