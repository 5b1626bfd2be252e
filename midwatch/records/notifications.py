"""Channels, and the outbox of notifications to send to them."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.notifications import ALERT_KINDS, RESULT
from midwatch.records import statements
from midwatch.records.database import Transaction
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

outbox = sa.Table(
    "notices",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("tenant_id", sa.Text, nullable=False),
    sa.Column("channel", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("fold", sa.Text),  # The coalescing key.
    sa.Column("events", sa.Integer, nullable=False, default=1),
    sa.Column("posted_at", Time, nullable=False),
    sa.Column("send_at", Time, index=True),
    sa.Column("tries", sa.Integer, nullable=False, default=0),
    sa.Column("sent_at", Time, index=True),
    sa.ForeignKeyConstraint(
        ["tenant_id", "channel"], [channels.c.tenant_id, channels.c.name], ondelete="CASCADE"
    ),
    sa.Index(None, "tenant_id", "channel", "fold"),
    sqlite_autoincrement=True,  # A slow sender may still hold the id of a deleted row.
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
    coalesce_key: str | None  # Notifications that share it are repeats of each other.
    events: int  # How many were coalesced into this one, itself included.
    posted_at: datetime
    send_at: datetime | None  # None once it is sent.
    tries: int
    sent_at: datetime | None


def put_channel(tx: Transaction, tenant_id: str, name: str, service: str, sealed: bytes) -> None:
    values = {"service": service, "sealed_url": sealed, "delivered_at": None, "error": None}
    statements.put(tx, channels, tenant_id=tenant_id, name=name, **values)


def channel(tx: Transaction, tenant_id: str, name: str) -> Channel | None:
    row = tx.execute(sa.select(channels).filter_by(tenant_id=tenant_id, name=name)).first()
    return Channel(**row._asdict()) if row else None


def channels_of(tx: Transaction, tenant_id: str) -> list[Channel]:
    query = sa.select(channels).filter_by(tenant_id=tenant_id).order_by(channels.c.name)
    return [Channel(**row._asdict()) for row in tx.execute(query)]


def all_channels(tx: Transaction) -> list[Channel]:
    return [Channel(**row._asdict()) for row in tx.execute(sa.select(channels))]


def update_channel(tx: Transaction, tenant_id: str, name: str, **values: Any) -> None:
    tx.execute(sa.update(channels).filter_by(tenant_id=tenant_id, name=name).values(values))


def remove_channel(tx: Transaction, tenant_id: str, name: str) -> None:
    tx.execute(sa.delete(channels).filter_by(tenant_id=tenant_id, name=name))


def add(tx: Transaction, coalesce_key: str | None, **values: Any) -> None:
    tx.execute(sa.insert(outbox), {"fold": coalesce_key, **values})


def update(tx: Transaction, notification_id: int, **values: Any) -> None:
    tx.execute(sa.update(outbox).filter_by(id=notification_id).values(values))


def claim(tx: Transaction, seen: Notification, until: datetime) -> bool:
    """Count a try and postpone the next. False if it was claimed or coalesced since it was read."""
    change = sa.update(outbox).filter_by(id=seen.id, tries=seen.tries, events=seen.events)
    return tx.execute(change.values(tries=seen.tries + 1, send_at=until)).rowcount > 0


def remove(tx: Transaction, notification_id: int) -> None:
    tx.execute(sa.delete(outbox).filter_by(id=notification_id))


def runs_with_unsent_results(tenant_id: str) -> sa.Select[str]:
    """A subquery for their ids. A result is read from its run's files and log when it is sent."""
    unsent = sa.select(outbox.c.run_id).filter_by(tenant_id=tenant_id, kind=RESULT)
    return unsent.where(outbox.c.send_at.is_not(None))


def remove_sent(tx: Transaction, tenant_id: str, before: datetime) -> None:
    tx.execute(sa.delete(outbox).filter_by(tenant_id=tenant_id).where(outbox.c.sent_at < before))


def latest(tx: Transaction, tenant_id: str, channel: str, key: str) -> Notification | None:
    """The channel's newest notification with that coalescing key."""
    found = where(tx, _with_keys(tenant_id, [channel], [key]))
    return found[-1] if found else None


def end_coalescing(tx: Transaction, tenant_id: str, keys: Collection[str]) -> None:
    """Drop the held-back repeats with these keys, so that the next one is sent at once."""
    matching = _with_keys(tenant_id, [each.name for each in channels_of(tx, tenant_id)], keys)
    held_back = (outbox.c.tries == 0, outbox.c.send_at > outbox.c.posted_at)
    tx.execute(sa.delete(outbox).where(matching, *held_back))
    tx.execute(sa.update(outbox).where(matching).values(fold=None))


def where(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> list[Notification]:
    query = sa.select(outbox).where(*conditions).order_by(outbox.c.id)
    return [Notification(*row) for row in tx.execute(query)]


def unsent_results(tx: Transaction, tenant_id: str, channel: str) -> list[Notification]:
    mine = (outbox.c.tenant_id == tenant_id, outbox.c.channel == channel)
    return where(tx, *mine, outbox.c.kind == RESULT, outbox.c.send_at.is_not(None))


def count_unsent(tx: Transaction, tenant_id: str, channel: str) -> int:
    query = sa.select(sa.func.count(outbox.c.id)).filter_by(tenant_id=tenant_id, channel=channel)
    return tx.execute(query.where(outbox.c.send_at.is_not(None))).scalar_one()


def ready(
    tx: Transaction, now: datetime, limit: int, kinds: Collection[str] = ()
) -> list[Notification]:
    """Each channel's oldest notification that is due. First tries come before retries.

    Alerts and results are left out unless `kinds` names them.
    """
    due = sa.select(*outbox.c["id", "tenant_id", "channel"]).where(outbox.c.send_at <= now)
    due = due.where(
        outbox.c.kind.in_(kinds) if kinds else outbox.c.kind.not_in((*ALERT_KINDS, RESULT))
    )
    # Materialized, or the planner would scan every sent row to avoid sorting for the GROUP BY.
    picked = due.cte().prefix_with("MATERIALIZED").c
    oldest = sa.select(sa.func.min(picked.id)).group_by(picked.tenant_id, picked.channel)
    query = sa.select(outbox).where(outbox.c.id.in_(oldest))
    rows = tx.execute(query.order_by(outbox.c.tries, outbox.c.id).limit(limit))
    return [Notification(*row) for row in rows]


def _with_keys(
    tenant_id: str, channel_names: Collection[str], keys: Collection[str]
) -> sa.ColumnElement[bool]:
    return sa.and_(
        outbox.c.tenant_id == tenant_id,
        outbox.c.channel.in_(channel_names),
        outbox.c.fold.in_(keys),
    )
