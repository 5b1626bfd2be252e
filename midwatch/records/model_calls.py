"""Each run's model calls, and what each task has spent in a month."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from midwatch.model.llm.budgets import Basis
from midwatch.model.runs.run import ACTIVE
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import Run, runs
from midwatch.records.schema import Money, Time, metadata, run_column, tenant_column

model_calls = sa.Table(
    "model_calls",
    metadata,
    run_column(primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("time", Time, nullable=False),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("input_tokens", sa.BigInteger, nullable=False),
    sa.Column("output_tokens", sa.BigInteger, nullable=False),
    sa.Column("cost", Money, nullable=False),
    sa.Column("basis", sa.Text),
    sa.Index(None, "run_id", "basis"),
)

# Not computed from runs, because retention can remove a run within its month.
task_spend = sa.Table(
    "task_spend",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("task", sa.Text, primary_key=True),
    sa.Column("month", sa.Text, primary_key=True),
    sa.Column("cost", Money, nullable=False),
    sa.Column("dearest_call", Money, nullable=False),
)

_CALLS = sa.select(model_calls)
_NEWEST_FIRST = _CALLS.order_by(model_calls.c.number.desc())
_SPEND = sa.select(task_spend.c.cost, task_spend.c.dearest_call)


@dataclass(frozen=True)
class CallRow:
    run_id: str
    number: int
    attempt: int
    time: datetime
    host: str
    model: str
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = Decimal()
    basis: Basis | None = None  # None while the call is under way.


def next_number(tx: Transaction, run_id: str) -> int:
    newest = statements.first(tx, _NEWEST_FIRST, run_id=run_id)
    return int(newest.number) + 1 if newest else 1


def newest_ended(tx: Transaction, run_id: str) -> CallRow | None:
    query = _NEWEST_FIRST.filter_by(run_id=run_id).where(model_calls.c.basis.is_not(None))
    row = tx.execute(query.limit(1)).first()
    return CallRow(**row._asdict()) if row else None


def put(tx: Transaction, call: CallRow) -> None:
    statements.put(tx, model_calls, **vars(call))


def find(tx: Transaction, **equal: Any) -> CallRow | None:
    row = statements.first(tx, _CALLS, **equal)
    return CallRow(**row._asdict()) if row else None


def remove(tx: Transaction, run_id: str, number: int) -> None:
    tx.execute(sa.delete(model_calls).filter_by(run_id=run_id, number=number))


def remove_some(tx: Transaction, run_ids: Collection[str], limit: int) -> bool:
    """Remove up to `limit` calls of these runs. Returns whether that was all of them."""
    key = model_calls.c["run_id", "number"]
    some = sa.select(*key).where(model_calls.c.run_id.in_(run_ids)).limit(limit)
    return tx.execute(sa.delete(model_calls).where(sa.tuple_(*key).in_(some))).rowcount < limit


def mark_lost(tx: Transaction, run_id: str) -> None:
    tx.execute(sa.update(model_calls).filter_by(run_id=run_id, basis=None).values(basis="lost"))


def page(tx: Transaction, run: Run, after: int, limit: int) -> list[CallRow]:
    """In order, without the calls that are still under way."""
    query = _CALLS.filter_by(run_id=run.id).where(model_calls.c.number > after)
    if run.status in ACTIVE:
        query = query.where(model_calls.c.basis.is_not(None))
    rows = tx.execute(query.order_by(model_calls.c.number).limit(limit))
    return [CallRow(**row._asdict()) for row in rows]


def open_calls_of_task(tx: Transaction, run: Run, since: datetime) -> int:
    """How many calls that began since then are under way, in all the runs of this run's task."""
    query = sa.select(sa.func.count()).select_from(runs.join(model_calls))
    query = query.where(
        runs.c.status.in_(ACTIVE),
        runs.c.tenant_id == run.tenant_id,
        runs.c.task == run.task,
        model_calls.c.attempt == runs.c.attempt,
        model_calls.c.basis.is_(None),
        model_calls.c.time >= since,
    )
    return tx.scalar(query) or 0


def month_of_task(tx: Transaction, run: Run, month: str) -> tuple[Decimal, Decimal]:
    """What the run's task has spent in that month, and the cost of its dearest call."""
    row = statements.first(tx, _SPEND, tenant_id=run.tenant_id, task=run.task, month=month)
    return (row.cost, row.dearest_call) if row else (Decimal(), Decimal())


def set_month_of_task(
    tx: Transaction, run: Run, month: str, cost: Decimal, dearest_call: Decimal
) -> None:
    key = {"tenant_id": run.tenant_id, "task": run.task, "month": month}
    statements.put(tx, task_spend, **key, cost=cost, dearest_call=dearest_call)


def remove_spend_before(tx: Transaction, tenant_id: str, month: str) -> None:
    ours = sa.delete(task_spend).filter_by(tenant_id=tenant_id)
    tx.execute(ours.where(task_spend.c.month < month))
