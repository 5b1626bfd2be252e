"""The files that each run was given, and those that it left. Prune keeps every tree named here."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.files.tree import Node
from midwatch.model.files.types import RejectedPath
from midwatch.model.runs.run import OPEN
from midwatch.records import statements
from midwatch.records.database import Transaction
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


def roots(tx: Transaction, tenant_id: str, **equal: Any) -> set[Node]:
    trees = (snapshots.c[name] for name in ("given", "synced", "result", "accepted"))
    rows = tx.execute(sa.select(*trees).filter_by(tenant_id=tenant_id, **equal).distinct())
    return {root for row in rows for root in row if root}


def remove_finished_before(
    tx: Transaction, tenant_id: str, workspace: str | None, cutoff: datetime
) -> None:
    """Remove the snapshots of runs that ended before the cutoff, in one workspace or in all."""
    ended = sa.select(runs.c.id).where(
        runs.c.tenant_id == tenant_id, runs.c.status.not_in(OPEN), runs.c.finished_at < cutoff
    )
    if workspace:
        ended = ended.where(runs.c.workspace == workspace)
    tx.execute(sa.delete(snapshots).where(snapshots.c.run_id.in_(ended)))
