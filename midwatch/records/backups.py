"""The plan of the regular backups. There is one row, or none if they are turned off."""

from dataclasses import asdict, fields

import sqlalchemy as sa

from midwatch.model.schedules.backups import BackupPlan
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.schema import Time, metadata

backup_plan = sa.Table(
    "backup_plan",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("host_id", sa.Text, nullable=False),
    sa.Column("folder", sa.Text, nullable=False),
    sa.Column("cron", sa.Text, nullable=False),
    sa.Column("since", Time, nullable=False),
    sa.Column("sent", sa.Boolean, nullable=False),
    sa.Column("taken_at", Time),
    sa.Column("finished_at", Time),
    sa.Column("error", sa.Text),
)

_PLAN = sa.select(*(backup_plan.c[field.name] for field in fields(BackupPlan)))


def plan(tx: Transaction) -> BackupPlan | None:
    row = tx.execute(_PLAN).first()
    return BackupPlan(*row) if row else None


def put_plan(tx: Transaction, new: BackupPlan) -> None:
    statements.put(tx, backup_plan, id="regular", **asdict(new))


def remove_plan(tx: Transaction) -> None:
    tx.execute(sa.delete(backup_plan))
