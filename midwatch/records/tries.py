"""Finding earlier tries, and the input that waits for the terminal of one."""

from typing import NamedTuple

import sqlalchemy as sa

from midwatch.model.runs.run import Trigger
from midwatch.records import runs, statements
from midwatch.records.database import Transaction, upsert
from midwatch.records.runs import Run
from midwatch.records.schema import metadata, run_column

inputs = sa.Table(
    "terminal_inputs",
    metadata,
    run_column(primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    sa.Column("rows", sa.Integer, nullable=False),
    sa.Column("columns", sa.Integer, nullable=False),
)

_INPUTS = sa.select(inputs).order_by(inputs.c.number)


class Input(NamedTuple):
    run_id: str
    number: int
    sealed: bytes  # What was typed, encrypted.
    rows: int
    columns: int


def latest(tx: Transaction, tenant_id: str, task: str, actor: str) -> Run | None:
    """The last try of the task that this actor approved."""
    run = runs.runs.c
    theirs = (run.tenant_id == tenant_id, run.task == task, run.actor == actor)
    found = runs.where(tx, *theirs, run.trigger == Trigger.TRY, limit=1, newest_first=True)
    return next(iter(found), None)


def add_input(tx: Transaction, new: Input) -> None:
    tx.execute(upsert(tx, inputs).on_conflict_do_nothing(), new._asdict())


def waiting_input(tx: Transaction, run_id: str) -> list[Input]:
    return [Input(*row) for row in statements.select(tx, _INPUTS, run_id=run_id)]


def count_input(tx: Transaction, run_id: str) -> int:
    counted = sa.select(sa.func.count()).select_from(inputs).filter_by(run_id=run_id)
    return tx.execute(counted).scalar_one()


def remove_input(tx: Transaction, run_id: str, up_to: int) -> None:
    tx.execute(sa.delete(inputs).filter_by(run_id=run_id).where(inputs.c.number <= up_to))
