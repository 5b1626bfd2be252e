"""Channels, and the outbox of what is to be said on them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.records.database import Transaction, upsert
from midwatch.records.schema import Serial, Time, metadata, tenant_column

channels = sa.Table(
    "channels",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("service", sa.Text, nullable=False),
    sa.Column("sealed_url", sa.LargeBinary, nullable=False),
    sa.Column("delivered_at", Time),
    sa.Column("error", sa.Text),
)

notices = sa.Table(
    "notices",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("tenant_id", sa.Text, nullable=False),
    sa.Column("channel", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("fold", sa.Text),
    sa.Column("events", sa.Integer, nullable=False, default=1),
    sa.Column("posted_at", Time, nullable=False),
    sa.Column("send_at", Time, index=True),
    sa.Column("tries", sa.Integer, nullable=False, default=0),
    sa.Column("sent_at", Time, index=True),
    sa.ForeignKeyConstraint(
        ["tenant_id", "channel"], [channels.c.tenant_id, channels.c.name], ondelete="CASCADE"
    ),
    sa.Index(None, "tenant_id", "channel", "fold"),
    sqlite_autoincrement=True,  # A sender that outlives its notice must not meet its id again.
)


@dataclass(frozen=True)
class Channel:
    tenant_id: str
    name: str
    service: str
    sealed_url: bytes
    delivered_at: datetime | None
    error: str | None  # Why the latest delivery failed, if it did.


@dataclass(frozen=True)
class Notification:
    id: int
    tenant_id: str
    channel: str
    kind: str
    title: str
    body: str
    run_id: str | None
    fold: str | None  # Notices that share this are repeats of each other.
    events: int  # How many were folded into this one, itself included.
    posted_at: datetime
    send_at: datetime | None  # None once it is sent.
    tries: int
    sent_at: datetime | None


def put_channel(tx: Transaction, tenant_id: str, name: str, service: str, sealed: bytes) -> None:
    values = {"service": service, "sealed_url": sealed, "delivered_at": None, "error": None}
    insert = upsert(tx, channels).values(tenant_id=tenant_id, name=name, **values)
    tx.execute(insert.on_conflict_do_update(index_elements=channels.primary_key, set_=values))


def channel(tx: Transaction, tenant_id: str, name: str) -> Channel | None:
    row = tx.execute(sa.select(channels).filter_by(tenant_id=tenant_id, name=name)).first()
    return Channel(**row._asdict()) if row else None


def channels_of(tx: Transaction, tenant_id: str) -> list[Channel]:
    query = sa.select(channels).filter_by(tenant_id=tenant_id).order_by(channels.c.name)
    return [Channel(**row._asdict()) for row in tx.execute(query)]


def update_channel(tx: Transaction, tenant_id: str, name: str, **values: Any) -> None:
    tx.execute(sa.update(channels).filter_by(tenant_id=tenant_id, name=name).values(values))


def remove_channel(tx: Transaction, tenant_id: str, name: str) -> None:
    tx.execute(sa.delete(channels).filter_by(tenant_id=tenant_id, name=name))


def add(tx: Transaction, **values: Any) -> None:
    tx.execute(sa.insert(notices), values)


def update(tx: Transaction, *conditions: sa.ColumnElement[bool], **values: Any) -> int:
    return tx.execute(sa.update(notices).where(*conditions).values(values)).rowcount


def remove(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> None:
    tx.execute(sa.delete(notices).where(*conditions))


def where(
    tx: Transaction, *conditions: sa.ColumnElement[bool], limit: int | None = None
) -> list[Notification]:
    query = sa.select(notices).where(*conditions).order_by(notices.c.id).limit(limit)
    return [Notification(**row._asdict()) for row in tx.execute(query)]


def count(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> int:
    return tx.execute(sa.select(sa.func.count(notices.c.id)).where(*conditions)).scalar_one()


def ready(tx: Transaction, now: datetime, limit: int) -> list[Notification]:
    """The oldest notice whose time has come, of each channel. Fresh ones go before retries."""
    due = sa.select(*notices.c["id", "tenant_id", "channel"]).where(notices.c.send_at <= now)
    # Picked first: to save itself the grouping, the database would walk all that was ever sent.
    picked = due.cte().prefix_with("MATERIALIZED").c
    oldest = sa.select(sa.func.min(picked.id)).group_by(picked.tenant_id, picked.channel)
    query = sa.select(notices).where(notices.c.id.in_(oldest))
    rows = tx.execute(query.order_by(notices.c.tries, notices.c.id).limit(limit))
    return [Notification(**row._asdict()) for row in rows]
