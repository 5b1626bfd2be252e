"""Builds of environments. One that is ready holds a tree, which prune keeps."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from midwatch.model.dependencies.types import (
    UNFINISHED,
    BuildStatus,
    Cause,
    Package,
    PackageChange,
)
from midwatch.model.files.tree import Node
from midwatch.model.runs.run import Trigger
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import Time, metadata, tenant_column
from midwatch.records.tasks import revisions, tasks
from midwatch.records.versions import Root

# A row stays this long after its build, because a tenant's build time is limited by the day.
DAY = timedelta(days=1)

builds = sa.Table(
    "environments",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    tenant_column(),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("revision", sa.Text, nullable=False),
    sa.Column("cause", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False, index=True),
    sa.Column("host_id", sa.Text),
    sa.Column("attempt", sa.Integer, nullable=False, default=0),
    sa.Column("requested_at", Time, nullable=False),
    sa.Column("started_at", Time),
    sa.Column("finished_at", Time),
    sa.Column("message", sa.Text),
    sa.Column("platform", sa.Text),
    sa.Column("digest", sa.Text),
    sa.Column("root", Root),
    sa.Column("packages", sa.JSON, nullable=False, default=[]),
    sa.Column("changes", sa.JSON, nullable=False, default=[]),
    sa.Column("log", sa.LargeBinary),
    sa.Column("log_size", sa.BigInteger, nullable=False, default=0),
    sa.Index(None, "tenant_id", "key"),
)


@dataclass(frozen=True)
class Build:
    id: str
    tenant_id: str
    key: str  # Of the declaration.
    task: str  # The task and the revision that first needed it.
    revision: str
    cause: Cause
    status: BuildStatus
    host_id: str | None  # While it is queued: the host that needs it.
    attempt: int
    requested_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    message: str | None
    platform: str | None  # What an image must have in order to run the result.
    digest: str | None  # Of the result's content.
    root: Node | None


class Details(NamedTuple):
    packages: list[Package]
    changes: list[PackageChange]
    log: bytes | None  # Sealed.
    log_size: int


_BUILDS = sa.select(*(builds.c[field.name] for field in fields(Build)))
_DETAILS = sa.select(*builds.c[Details._fields])


def insert(tx: Transaction, **values: Any) -> Build:
    return _build(tx.execute(sa.insert(builds).returning(builds), values).one())


def update(tx: Transaction, build_id: str, **values: Any) -> Build:
    return _build(statements.update(tx, builds, values, id=build_id))


def matching(tx: Transaction, **equal: Any) -> list[Build]:
    """Newest first."""
    found = map(_build, statements.select(tx, _BUILDS, **equal))
    return sorted(found, key=lambda build: build.requested_at, reverse=True)


def find(tx: Transaction, **equal: Any) -> Build | None:
    return next(iter(matching(tx, **equal)), None)


def details(tx: Transaction, build: Build) -> Details:
    return Details(*statements.select(tx, _DETAILS, id=build.id)[0])


def unfinished(tx: Transaction) -> list[Build]:
    return [build for status in UNFINISHED for build in matching(tx, status=status)]


def revisions_being_built(tenant_id: str) -> sa.Select[str]:
    """A subquery for their digests. Each attempt of a build reads its revision and that skill."""
    ours = sa.select(builds.c.revision).filter_by(tenant_id=tenant_id)
    return ours.where(builds.c.status.in_(sorted(UNFINISHED)))


def any_finished_since(tx: Transaction, moment: datetime) -> bool:
    return bool(tx.scalar(sa.select(sa.exists().where(builds.c.finished_at > moment))))


def roots(tx: Transaction, tenant_id: str) -> set[Node]:
    query = sa.select(builds.c.root).filter_by(tenant_id=tenant_id, status=BuildStatus.READY)
    return set(tx.scalars(query))


def tenant_ids(tx: Transaction) -> list[str]:
    return list(tx.scalars(sa.select(builds.c.tenant_id).distinct()))


def is_approved(tx: Transaction, build: Build) -> bool:
    """Whether an approved revision, or a run that was admitted, still needs the build."""
    waiting = sa.select(runs.c.id).filter_by(
        tenant_id=build.tenant_id, finished_at=None, stop=None, awaited_build=build.id
    )
    approved = sa.select(tasks.c.approved_digest).filter_by(tenant_id=build.tenant_id)
    return bool(tx.scalar(waiting.limit(1))) or build.key in _keys(tx, build.tenant_id, approved)


def unused(tx: Transaction, tenant_id: str, now: datetime) -> list[Build]:
    """The finished builds that `remove` would change."""
    found = matching(tx, tenant_id=tenant_id)
    if not found:
        return []
    listed = sa.select(tasks.c.digest).filter_by(tenant_id=tenant_id, one_off=False)
    one_off = sa.select(tasks.c.digest).filter_by(tenant_id=tenant_id, one_off=True)
    needed = sa.union_all(
        listed,
        sa.select(tasks.c.approved_digest).filter_by(tenant_id=tenant_id),
        sa.select(runs.c.digest).filter_by(tenant_id=tenant_id, finished_at=None),
        sa.select(runs.c.digest)
        .filter_by(tenant_id=tenant_id, trigger=Trigger.TRY)
        .where(runs.c.finished_at > now - DAY),
    )
    needed_keys, one_off_keys = _keys(tx, tenant_id, needed), _keys(tx, tenant_id, one_off)
    newest = {build.key: build for build in reversed(found)}
    removable = []
    for build in found:
        old = build.finished_at is not None and build.finished_at < now - DAY
        ready = build.status is BuildStatus.READY
        in_use = build.key in needed_keys or (build.key in one_off_keys and not old)
        if (old or ready) and not (in_use and (ready or newest[build.key] is build)):
            removable.append(build)
    return removable


def remove(tx: Transaction, found: Collection[Build], now: datetime) -> None:
    """Release the builds' trees, which a later sweep deletes. A recent build keeps its row."""
    for build in found:
        if build.finished_at and build.finished_at < now - DAY:
            tx.execute(sa.delete(builds).filter_by(id=build.id))
        else:
            update(tx, build.id, status=BuildStatus.REMOVED, root=None)


def _keys(tx: Transaction, tenant_id: str, digests: Any) -> set[str]:
    query = sa.select(revisions.c.dependencies).filter_by(tenant_id=tenant_id)
    return set(filter(None, tx.scalars(query.where(revisions.c.digest.in_(digests)).distinct())))


def _build(row: statements.Row) -> Build:
    values = {field.name: getattr(row, field.name) for field in fields(Build)}
    values.update(cause=Cause(row.cause), status=BuildStatus(row.status))
    return Build(**values)
