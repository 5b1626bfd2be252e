"""The hosts that run sandboxes, as each one's last heartbeat described it."""

from dataclasses import asdict
from datetime import datetime

import sqlalchemy as sa

from midwatch.model.runs.placement import HostCapacity
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.schema import Time, metadata

hosts = sa.Table(
    "hosts",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("memory", sa.BigInteger, nullable=False),
    sa.Column("slots", sa.Integer, nullable=False),
    sa.Column("images", sa.JSON, nullable=False),
    sa.Column("draining", sa.Boolean, nullable=False),
    sa.Column("seen_at", Time, nullable=False),
    sa.Column("starts", sa.Integer),
    sa.Column("fault", sa.Text),
    sa.Column("disk", sa.BigInteger),
    sa.Column("warning", sa.Text),
)

_SEEN = sa.select(hosts).where(hosts.c.seen_at >= sa.bindparam("since")).order_by(hosts.c.id)


def put_heartbeat(tx: Transaction, host: HostCapacity) -> None:
    statements.put(tx, hosts, **asdict(host))


def seen_since(tx: Transaction, since: datetime) -> list[HostCapacity]:
    return [HostCapacity(**row._asdict()) for row in tx.execute(_SEEN, {"since": since})]
