"""Workspaces and their versions. A workspace's head is its version with the highest number."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from midwatch.model.files.tree import Node
from midwatch.model.files.version import Version
from midwatch.model.runs.run import OPEN
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import Time, metadata, tenant_column


class Root(sa.TypeDecorator[Node]):
    """The node of a tree's top folder."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Node | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else msgspec.msgpack.encode(value)

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> Node | None:
        return None if value is None else msgspec.msgpack.decode(value, type=Node)


versions = sa.Table(
    "versions",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("workspace", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("root", Root, nullable=False),
    sa.Column("time", Time, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("run_id", sa.Text, index=True),
    sa.Column("added", sa.Integer, nullable=False),
    sa.Column("changed", sa.Integer, nullable=False),
    sa.Column("deleted", sa.Integer, nullable=False),
    sa.Column("paths", sa.JSON, nullable=False),
    # Whether the bucket is known to have this version's marker.
    sa.Column("marked", sa.Boolean, nullable=False, default=False, index=True),
)

_NEWEST_FIRST = sa.select(*versions.c[Version.__struct_fields__]).order_by(versions.c.number.desc())


def insert(tx: Transaction, version: Version, *, marked: bool = False) -> None:
    tx.execute(sa.insert(versions), {**msgspec.structs.asdict(version), "marked": marked})


def newest(tx: Transaction, *conditions: sa.ColumnElement[bool], **equal: Any) -> Version | None:
    return next(iter(where(tx, *conditions, limit=1, **equal)), None)


def head(tx: Transaction, tenant_id: str, workspace: str) -> Version | None:
    row = statements.first(tx, _NEWEST_FIRST, tenant_id=tenant_id, workspace=workspace)
    return Version(*row) if row else None


def where(
    tx: Transaction, *conditions: sa.ColumnElement[bool], limit: int | None = None, **equal: Any
) -> list[Version]:
    """Newest first."""
    query = _NEWEST_FIRST.where(*conditions).filter_by(**equal)
    return [Version(*row) for row in tx.execute(query.limit(limit))]


def up_to(
    tx: Transaction, tenant_id: str, workspace: str, number: int, limit: int
) -> list[Version]:
    """This version and earlier ones, newest first."""
    return where(tx, _of(tenant_id, workspace), versions.c.number <= number, limit=limit)


def starting_at(tx: Transaction, tenant_id: str, workspace: str, number: int) -> list[Version]:
    """This version and later ones, oldest first."""
    return where(tx, _of(tenant_id, workspace), versions.c.number >= number)[::-1]


def workspaces(
    tx: Transaction, tenant_id: str, after: str = "", limit: int | None = None
) -> list[str]:
    name = versions.c.workspace
    query = sa.select(name).distinct().where(versions.c.tenant_id == tenant_id, name > after)
    return list(tx.scalars(query.order_by(name).limit(limit)))


def roots(tx: Transaction, tenant_id: str) -> set[Node]:
    return set(tx.scalars(sa.select(versions.c.root).filter_by(tenant_id=tenant_id)))


def head_numbers(tx: Transaction, tenant_id: str) -> dict[str, int]:
    query = sa.select(versions.c.workspace, sa.func.max(versions.c.number))
    rows = tx.execute(query.filter_by(tenant_id=tenant_id).group_by(versions.c.workspace))
    return dict(rows.all())


def roots_after(tx: Transaction, tenant_id: str, heads: Mapping[str, int]) -> set[Node]:
    """The trees of the versions that are newer than an earlier result of `head_numbers`."""
    return {
        version.root
        for name, _ in head_numbers(tx, tenant_id).items() - heads.items()
        for version in where(tx, _of(tenant_id, name), versions.c.number > heads.get(name, 0))
    }


def oldest_number(tx: Transaction, tenant_id: str, workspace: str) -> int:
    query = sa.select(sa.func.min(versions.c.number)).where(_of(tenant_id, workspace))
    return tx.scalar(query) or 0


def mark(tx: Transaction, version: Version) -> None:
    change = sa.update(versions).where(_of(version.tenant_id, version.workspace))
    tx.execute(change.filter_by(number=version.number).values(marked=True))


def replaced(tx: Transaction, tenant_id: str, workspace: str, cutoff: datetime) -> list[int]:
    """The versions replaced before the cutoff, up to the first that an open run needs."""
    number, ours = versions.c.number, _of(tenant_id, workspace)
    recent = tx.scalar(sa.select(sa.func.min(number)).where(ours, versions.c.time > cutoff))
    then = tx.scalar(sa.select(sa.func.max(number)).where(ours, versions.c.time <= cutoff))
    first_kept = min(filter(None, (recent, _needed(tx, tenant_id, workspace), then)), default=0)
    return list(tx.scalars(sa.select(number).where(ours, number < first_kept).order_by(number)))


def remove_up_to(tx: Transaction, tenant_id: str, workspace: str, number: int) -> int:
    """Remove this version and the earlier ones, unless an open run needs them by now."""
    first_kept = min(number + 1, _needed(tx, tenant_id, workspace) or number + 1)
    older = sa.delete(versions).where(_of(tenant_id, workspace), versions.c.number < first_kept)
    return tx.execute(older).rowcount


def _needed(tx: Transaction, tenant_id: str, workspace: str) -> int | None:
    bases = sa.select(sa.func.min(runs.c.base_version)).where(runs.c.status.in_(OPEN))
    ours = bases.where(runs.c.tenant_id == tenant_id, runs.c.workspace == workspace)
    needed: int | None = tx.scalar(ours)
    return needed


def _of(tenant_id: str, workspace: str) -> sa.ColumnElement[bool]:
    return sa.and_(versions.c.tenant_id == tenant_id, versions.c.workspace == workspace)
