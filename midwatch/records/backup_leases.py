"""The backups in progress. A lease expires by itself, in case its backup was killed."""

from datetime import datetime

import sqlalchemy as sa

from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.schema import Time, metadata

leases = sa.Table(
    "backup_leases",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("expires_at", Time, nullable=False),
)


def put(tx: Transaction, lease_id: str, expires_at: datetime) -> None:
    statements.put(tx, leases, id=lease_id, expires_at=expires_at)


def remove(tx: Transaction, lease_id: str, now: datetime) -> None:
    """Remove this lease, and all that have expired."""
    tx.execute(sa.delete(leases).where((leases.c.id == lease_id) | (leases.c.expires_at <= now)))


def any_held(tx: Transaction, now: datetime) -> bool:
    return tx.scalar(sa.select(leases.c.id).where(leases.c.expires_at > now).limit(1)) is not None
