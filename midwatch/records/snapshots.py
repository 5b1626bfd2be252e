"""The files that each run was given, and those that it left. Prune keeps every tree named here."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.files.tree import Node
from midwatch.model.files.types import RejectedPath
from midwatch.records import notifications, statements
from midwatch.records.database import Transaction
from midwatch.records.retention import ended_since_or_open
from midwatch.records.runs import runs
from midwatch.records.schema import metadata, run_column, tenant_column
from midwatch.records.versions import Root

snapshots = sa.Table(
    "snapshots",
    metadata,
    run_column(primary_key=True),
    tenant_column(),
    sa.Column("workspace", sa.Text, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("version", sa.Integer),
    sa.Column("given", Root, nullable=False),
    sa.Column("synced", Root, nullable=False),
    sa.Column("result", Root),
    sa.Column("accepted", Root),
    sa.Column("conflicts", sa.JSON, nullable=False),
    sa.Column("rejected", sa.JSON, nullable=False),
    sa.Column("warnings", sa.JSON, nullable=False),
    sa.Column("deleted", sa.Integer, nullable=False),
    sa.Index(None, "tenant_id", "workspace"),
)

_SNAPSHOTS = sa.select(snapshots)


@dataclass(frozen=True)
class Snapshot:
    """Each tree covers the whole workspace, including the paths that `read` hid from the job."""

    run_id: str
    tenant_id: str
    workspace: str
    attempt: int
    version: int | None  # The one that it started from.
    given: Node  # That version, with what live sync has brought in since.
    synced: Node  # The same, with what live sync has committed.
    result: Node | None = None  # What the job left.
    accepted: Node | None = None  # The same, without what guardrails hold back.
    conflicts: dict[str, str] = field(default_factory=dict)  # A sentence for each path.
    rejected: list[RejectedPath] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    deleted: int = 0  # Deleted files, not counting those that were only moved.


def put(tx: Transaction, snapshot: Snapshot) -> None:
    statements.put(tx, snapshots, **vars(snapshot))


def find(tx: Transaction, **equal: Any) -> Snapshot | None:
    row = statements.first(tx, _SNAPSHOTS, **equal)
    return Snapshot(**row._asdict()) if row else None


def roots(
    tx: Transaction, tenant_id: str, since: datetime | None = None, **equal: Any
) -> set[Node]:
    """With `since`, only the trees of runs that may have changed since then."""
    query = sa.select(*snapshots.c["given", "synced", "result", "accepted"]).distinct()
    if since:  # Without the tenant as a filter, for which the planner would scan all its rows.
        query = query.where(snapshots.c.run_id.in_(ended_since_or_open(tenant_id, since)))
    else:
        query = query.filter_by(tenant_id=tenant_id)
    return {root for row in tx.execute(query.filter_by(**equal)) for root in row if root}


def of_runs_ended_before(
    tx: Transaction, tenant_id: str, workspace: str | None, cutoff: datetime
) -> list[str]:
    """The runs that ended before the cutoff and have a snapshot, in one workspace or in all."""
    query = sa.select(snapshots.c.run_id).filter_by(tenant_id=tenant_id)
    query = query.where(
        snapshots.c.run_id.not_in(notifications.runs_with_unsent_results(tenant_id))
    )
    if workspace:
        query = query.filter_by(workspace=workspace)
    return list(tx.scalars(query.join(runs).where(runs.c.finished_at < cutoff)))


def remove(tx: Transaction, run_ids: Collection[str]) -> None:
    tx.execute(sa.delete(snapshots).where(snapshots.c.run_id.in_(run_ids)))
