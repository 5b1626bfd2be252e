"""The most disk that each task's latest attempt used. Placement counts it for the next."""

import sqlalchemy as sa

from midwatch.model.units import MiB
from midwatch.records import statements, tasks
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.records.schema import metadata

_MIN_SIZE = 64 * MiB  # A task that used less has no row, and never waits for disk.

disk_needs = sa.Table(
    "disk_needs",
    metadata,
    *tasks.task_columns(),
    sa.Column("size", sa.BigInteger, nullable=False),
)

_NEEDS = sa.select(disk_needs)
_FORGET = sa.delete(disk_needs).filter_by(tenant_id=sa.bindparam("of"), task=sa.bindparam("name"))


def get(tx: Transaction, run: Run) -> int:
    row = statements.first(tx, _NEEDS, tenant_id=run.tenant_id, task=run.task)
    return row.size if row else 0


def put(tx: Transaction, run: Run, size: int) -> None:
    if run.is_try:
        return
    if size < _MIN_SIZE:
        tx.execute(_FORGET, {"of": run.tenant_id, "name": run.task})
    elif tasks.find(tx, run.tenant_id, run.task):
        statements.put(tx, disk_needs, tenant_id=run.tenant_id, task=run.task, size=size)
