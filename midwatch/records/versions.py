"""Workspaces and their versions. A workspace's head is its version with the highest number."""

from typing import Any

import msgspec
import sqlalchemy as sa

from midwatch.model.tree import Node
from midwatch.model.version import Version
from midwatch.records.database import Transaction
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

_FIELDS = sa.select(*(versions.c[name] for name in Version.__struct_fields__))


def insert(tx: Transaction, version: Version, *, marked: bool = False) -> None:
    tx.execute(sa.insert(versions), {**msgspec.structs.asdict(version), "marked": marked})


def newest(tx: Transaction, *conditions: sa.ColumnElement[bool], **equal: Any) -> Version | None:
    return next(iter(where(tx, *conditions, limit=1, **equal)), None)


def head(tx: Transaction, tenant_id: str, workspace: str) -> Version | None:
    return newest(tx, tenant_id=tenant_id, workspace=workspace)


def where(
    tx: Transaction, *conditions: sa.ColumnElement[bool], limit: int | None = None, **equal: Any
) -> list[Version]:
    """Newest first."""
    query = _FIELDS.where(*conditions).filter_by(**equal).order_by(versions.c.number.desc())
    return [Version(*row) for row in tx.execute(query.limit(limit))]


def workspaces(
    tx: Transaction, tenant_id: str, after: str = "", limit: int | None = None
) -> list[str]:
    name = versions.c.workspace
    query = sa.select(name).distinct().where(versions.c.tenant_id == tenant_id, name > after)
    return list(tx.scalars(query.order_by(name).limit(limit)))


def mark(tx: Transaction, version: Version) -> None:
    tx.execute(sa.update(versions).where(_is(version)).values(marked=True))


def remove(tx: Transaction, version: Version) -> None:
    tx.execute(sa.delete(versions).where(_is(version)))


def _is(version: Version) -> sa.ColumnElement[bool]:
    return sa.and_(
        versions.c.tenant_id == version.tenant_id,
        versions.c.workspace == version.workspace,
        versions.c.number == version.number,
    )
