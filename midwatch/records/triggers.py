"""Tasks' webhooks, the versions that file triggers have seen, and the events that started runs."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import metadata, run_column, tenant_column
from midwatch.records.tasks import task_columns
from midwatch.records.versions import versions

hooks = sa.Table(
    "webhooks",
    metadata,
    *task_columns(),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("sealed_secret", sa.LargeBinary, nullable=False),
)

watches = sa.Table(
    "file_watches",
    metadata,
    *task_columns(),
    sa.Column("workspace", sa.Text, nullable=False),
    sa.Column("seen", sa.Integer, nullable=False),
)

events = sa.Table(
    "run_events",
    metadata,
    run_column(primary_key=True),
    tenant_column(),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
    sa.Index(None, "tenant_id", "size"),
)

_HOOKS, _WATCHES = sa.select(hooks), sa.select(watches)


@dataclass(frozen=True)
class Hook:
    tenant_id: str
    task: str
    id: str
    sealed_secret: bytes


@dataclass(frozen=True)
class Watch:
    tenant_id: str
    task: str
    workspace: str
    seen: int  # The changes up to this version have been dealt with.


def hook(tx: Transaction, **equal: Any) -> Hook | None:
    row = statements.first(tx, _HOOKS, **equal)
    return Hook(*row) if row else None


def put_hook(tx: Transaction, new: Hook) -> None:
    statements.put(tx, hooks, **vars(new))


def watch(tx: Transaction, tenant_id: str, task: str) -> Watch | None:
    row = statements.first(tx, _WATCHES, tenant_id=tenant_id, task=task)
    return Watch(*row) if row else None


def watches_with_new_versions(tx: Transaction) -> list[Watch]:
    newer = sa.exists().where(
        versions.c.tenant_id == watches.c.tenant_id,
        versions.c.workspace == watches.c.workspace,
        versions.c.number > watches.c.seen,
    )
    return [Watch(*row) for row in tx.execute(_WATCHES.where(newer))]


def put_watch(tx: Transaction, new: Watch) -> None:
    statements.put(tx, watches, **vars(new))


def remove_watch(tx: Transaction, tenant_id: str, task: str) -> None:
    tx.execute(sa.delete(watches).filter_by(tenant_id=tenant_id, task=task))


def put_event(tx: Transaction, tenant_id: str, run_id: str, sealed: bytes) -> None:
    statements.put(tx, events, run_id=run_id, tenant_id=tenant_id, size=len(sealed), sealed=sealed)


def sealed_event(tx: Transaction, run_id: str) -> bytes | None:
    sealed: bytes | None = tx.scalar(sa.select(events.c.sealed).filter_by(run_id=run_id))
    return sealed


def of_runs_ended_before(
    tx: Transaction, tenant_id: str, workspace: str | None, cutoff: datetime
) -> list[str]:
    """The runs that ended before the cutoff and have an event, in one workspace or in all."""
    query = sa.select(events.c.run_id).filter_by(tenant_id=tenant_id).join(runs)
    if workspace:
        query = query.where(runs.c.workspace == workspace)
    return list(tx.scalars(query.where(runs.c.finished_at < cutoff)))


def remove_some_events(tx: Transaction, run_ids: Collection[str], max_bytes: int) -> bool:
    """Remove about `max_bytes` of these runs' events. Returns whether that was all of them."""
    theirs = sa.select(events.c.run_id, events.c.size).where(events.c.run_id.in_(run_ids))
    found, chosen = tx.execute(theirs).all(), []
    for run_id, size in found:
        if max_bytes <= 0:
            break
        chosen.append(run_id)
        max_bytes -= size
    tx.execute(sa.delete(events).where(events.c.run_id.in_(chosen)))
    return len(chosen) == len(found)


def bytes_since(tx: Transaction, tenant_id: str, since: datetime) -> int:
    """The events of the runs that have ended since then."""
    ended = (runs.c.tenant_id == tenant_id, runs.c.finished_at >= since)
    return int(tx.scalar(sa.select(sa.func.sum(events.c.size)).join(runs).where(*ended)) or 0)


def stored_bytes(tx: Transaction, tenant_id: str) -> int:
    return int(tx.scalar(sa.select(sa.func.sum(events.c.size)).filter_by(tenant_id=tenant_id)) or 0)
