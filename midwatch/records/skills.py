"""The skills that each tenant has in the bucket."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from midwatch.records import environments, statements
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import Time, metadata, tenant_column
from midwatch.records.tasks import revisions, tasks

skills = sa.Table(
    "skills",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("blob", sa.Text),
    sa.Column("size", sa.BigInteger),
    sa.Column("stored_at", Time, nullable=False),
)

_SKILLS = sa.select(skills)


@dataclass(frozen=True)
class Skill:
    """One that was stored before this table existed has no `blob`, and at first no `size`."""

    tenant_id: str
    digest: str
    blob: str | None
    size: int | None
    stored_at: datetime


def add(tx: Transaction, skill: Skill) -> None:
    tx.execute(sa.insert(skills), vars(skill))


def find(tx: Transaction, tenant_id: str, digest: str) -> Skill | None:
    return next(iter(matching(tx, tenant_id=tenant_id, digest=digest)), None)


def matching(tx: Transaction, **equal: str | None) -> list[Skill]:
    return [Skill(*row) for row in statements.select(tx, _SKILLS, **equal)]


def set_size(tx: Transaction, skill: Skill, size: int) -> None:
    change = sa.update(skills).filter_by(tenant_id=skill.tenant_id, digest=skill.digest)
    tx.execute(change.values(size=size))


def stored_bytes(tx: Transaction, tenant_id: str) -> int:
    return int(tx.scalar(sa.select(sa.func.sum(skills.c.size)).filter_by(tenant_id=tenant_id)) or 0)


def unused(tx: Transaction, tenant_id: str, cutoff: datetime, limit: int) -> list[Skill]:
    """Those stored before the cutoff that no task has, nor a run or build that is not over."""
    of_tasks = (tasks.c.digest, tasks.c.approved_digest)
    of_runs = (runs.c.digest, runs.c.pending_digest)
    digests = sa.union_all(
        *(sa.select(column).filter_by(tenant_id=tenant_id) for column in of_tasks),
        *(sa.select(column).filter_by(tenant_id=tenant_id, finished_at=None) for column in of_runs),
        environments.revisions_being_built(tenant_id),
    )
    used = sa.select(revisions.c.skill).where(
        revisions.c.tenant_id == tenant_id,
        revisions.c.digest.in_(digests),
        revisions.c.skill.is_not(None),
    )
    query = _SKILLS.filter_by(tenant_id=tenant_id).where(
        skills.c.stored_at < cutoff, skills.c.digest.not_in(used)
    )
    return [Skill(*row) for row in tx.execute(query.limit(limit))]


def remove(tx: Transaction, skill: Skill) -> None:
    tx.execute(sa.delete(skills).filter_by(tenant_id=skill.tenant_id, digest=skill.digest))
