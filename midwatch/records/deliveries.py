"""What `deliver` has sent: for each run and channel, and each task's latest output."""

from typing import Any, cast

import sqlalchemy as sa

from midwatch.model.runs.run import Delivery
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import Run, runs
from midwatch.records.schema import metadata
from midwatch.records.tasks import task_columns

outputs = sa.Table(
    "delivered_outputs",
    metadata,
    *task_columns(),
    sa.Column("mac", sa.LargeBinary, nullable=False),
)

_OUTPUTS = sa.select(outputs)


def put(tx: Transaction, run_id: str, deliveries: list[Delivery]) -> None:
    statements.update(tx, runs, {"deliveries": deliveries}, id=run_id)


def update(tx: Transaction, run_id: str, channel: str, **values: Any) -> None:
    """Change the run's delivery to one channel, unless retention has removed the run."""
    if known := tx.scalar(sa.select(runs.c.deliveries).filter_by(id=run_id)):
        changed = [each | values if each["channel"] == channel else each for each in known]
        put(tx, run_id, cast("list[Delivery]", changed))


def last_output(tx: Transaction, run: Run) -> bytes | None:
    """The MAC of the output that the run's task delivered last."""
    row = statements.first(tx, _OUTPUTS, tenant_id=run.tenant_id, task=run.task)
    return row.mac if row else None


def put_output(tx: Transaction, run: Run, mac: bytes) -> None:
    statements.put(tx, outputs, tenant_id=run.tenant_id, task=run.task, mac=mac)
