"""Tasks and their revisions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from midwatch.model.errors import NotFound
from midwatch.model.names import check_name, nearest
from midwatch.model.pipelines.graph import Graph
from midwatch.model.pipelines.times import Calendar
from midwatch.model.runs.tries import as_tried
from midwatch.model.task import TaskSpec
from midwatch.records import statements
from midwatch.records.database import Transaction, upsert
from midwatch.records.runs import Run
from midwatch.records.schema import Time, metadata, tenant_column

revisions = sa.Table(
    "revisions",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("spec", sa.JSON, nullable=False),
    sa.Column("skill", sa.Text),
    sa.Column("created_at", Time, nullable=False),
    sa.Column("dependencies", sa.Text),
)

tasks = sa.Table(
    "tasks",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("approved_digest", sa.Text),
    sa.Column("approved_by", sa.Text),
    sa.Column("approved_at", Time),
    sa.Column("one_off", sa.Boolean, nullable=False, default=False),
    sa.Column("follows", sa.Text),
    sa.Column("source", sa.Text),
    sa.Index(None, "tenant_id", "follows"),
)

_TASKS, _REVISIONS = sa.select(tasks), sa.select(revisions)
_LINKS = sa.select(tasks.c.name, tasks.c.follows).where(tasks.c.follows > "")


@dataclass(frozen=True)
class Revision:
    digest: str
    spec: TaskSpec
    skill: str | None  # Names the stored archive of the skill's files.
    dependencies: str | None = None  # The key of its declaration, if it declares packages.


@dataclass(frozen=True)
class Task:
    tenant_id: str
    name: str
    digest: str
    approved_digest: str | None
    approved_by: str | None
    approved_at: datetime | None
    one_off: bool
    follows: str | None  # The `after` of the revision in force, with spaces between the names.
    source: str | None = None  # The file that it was last applied from.

    @property
    def parents(self) -> list[str]:
        return (self.follows or "").split()

    @classmethod
    def for_try(cls, tenant_id: str, name: str, digest: str, actor: str) -> "Task":
        """The approval that a try has for its one run. It is not stored as a task."""
        return cls(tenant_id, name, digest, digest, actor, None, False, None)

    @property
    def pending_digest(self) -> str | None:
        return None if self.digest == self.approved_digest else self.digest


def task_columns() -> list[sa.schema.SchemaItem]:
    """The key of a row that belongs to one task, and is deleted with it."""
    return [
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("task", sa.Text, primary_key=True),
        sa.ForeignKeyConstraint(
            ["tenant_id", "task"], [tasks.c.tenant_id, tasks.c.name], ondelete="CASCADE"
        ),
    ]


def find(tx: Transaction, tenant_id: str, name: str) -> Task | None:
    row = statements.first(tx, _TASKS, tenant_id=tenant_id, name=name)
    return Task(**row._asdict()) if row else None


def named(tx: Transaction, tenant_id: str, name: str) -> Task:
    """The task that a user asked for by name."""
    if task := find(tx, tenant_id, check_name("task", name)):
        return task
    near = nearest(name, (task.name for task in of_tenant(tx, tenant_id)))
    remedy = f"did you mean {near}?" if near else "`midwatch tasks` lists them."
    raise NotFound(f"There is no task {name}; {remedy}")


def of_tenant(
    tx: Transaction, tenant_id: str, after: str = "", limit: int | None = None
) -> list[Task]:
    """The tenant's tasks by name, without the one-off ones."""
    query = sa.select(tasks).where(
        tasks.c.tenant_id == tenant_id, ~tasks.c.one_off, tasks.c.name > after
    )
    return [Task(**row._asdict()) for row in tx.execute(query.order_by(tasks.c.name).limit(limit))]


def graph(tx: Transaction, tenant_id: str) -> Graph:
    """The links of the revisions in force."""
    rows = statements.select(tx, _LINKS, tenant_id=tenant_id)
    return Graph({row.name: row.follows.split() for row in rows})


def find_all(tx: Transaction, tenant_id: str, names: Iterable[str]) -> dict[str, Task]:
    rows = statements.among(tx, _TASKS.filter_by(tenant_id=tenant_id), tasks.c.name, names)
    return {row.name: Task(*row) for row in rows}


def count(tx: Transaction, tenant_id: str) -> int:
    """How many tasks the tenant has, without the one-off ones."""
    query = sa.select(sa.func.count()).where(tasks.c.tenant_id == tenant_id, ~tasks.c.one_off)
    return tx.execute(query).scalar_one()


def add_revisions(tx: Transaction, tenant_id: str, new: Iterable[Revision], now: datetime) -> None:
    shared = {"tenant_id": tenant_id, "created_at": now}
    stored = [
        shared | vars(r) | {"spec": r.spec.model_dump(mode="json")}
        for r in {r.digest: r for r in new}.values()
    ]
    tx.execute(upsert(tx, revisions).on_conflict_do_nothing(), stored)


def put(
    tx: Transaction, tenant_id: str, newest: Mapping[str, Revision], now: datetime, *, one_off: bool
) -> None:
    """Make these the newest revisions of the tasks so named. What is approved stays as it is."""
    add_revisions(tx, tenant_id, newest.values(), now)
    insert = upsert(tx, tasks)
    unapproved = tasks.c.approved_digest.is_(None)
    changes = {
        "digest": insert.excluded.digest,
        # An unapproved task follows too, so that it is refused each time that it would have run.
        "follows": sa.case((unapproved, insert.excluded.follows), else_=tasks.c.follows),
    }
    shared = {"tenant_id": tenant_id, "one_off": one_off}
    tx.execute(
        insert.on_conflict_do_update(index_elements=tasks.primary_key, set_=changes),
        [
            shared | {"name": n, "digest": r.digest, "follows": follows_of(r.spec)}
            for n, r in newest.items()
        ],
    )


def follows_of(spec: TaskSpec) -> str | None:
    return " ".join(spec.parents) or None


def update(tx: Transaction, task: Task, **values: Any) -> None:
    tx.execute(sa.update(tasks).where(_is(task.tenant_id, task.name)).values(values))


def set_source(tx: Transaction, tenant_id: str, names: Iterable[str], source: str | None) -> None:
    moved = [{"of": t.name} for t in find_all(tx, tenant_id, names).values() if t.source != source]
    if moved:
        change = sa.update(tasks).filter_by(tenant_id=tenant_id, name=sa.bindparam("of"))
        tx.execute(change.values(source=source), moved)


def withdraw_approval(tx: Transaction, task: Task) -> None:
    update(tx, task, approved_digest=None, approved_by=None, approved_at=None)


def remove(tx: Transaction, task: Task) -> None:
    tx.execute(sa.delete(tasks).where(_is(task.tenant_id, task.name)))


def revision(tx: Transaction, tenant_id: str, digest: str) -> Revision:
    [row] = statements.select(tx, _REVISIONS, tenant_id=tenant_id, digest=digest)
    return Revision(digest, TaskSpec.model_validate(row.spec), row.skill, row.dependencies)


def spec_in_force(tx: Transaction, task: Task) -> TaskSpec:
    """The revision that says when the task is due and whom to notify.

    With no approval it is the newest, so that each due time is recorded as a refused run.
    """
    return revision(tx, task.tenant_id, task.approved_digest or task.digest).spec


def spec_named(tx: Transaction, tenant_id: str, name: str) -> TaskSpec:
    return spec_in_force(tx, named(tx, tenant_id, name))


def calendar(tx: Transaction, tenant_id: str, name: str, links: Graph | None = None) -> Calendar:
    """When the task is due. `links` is the tenant's graph, if the caller has read it."""
    links = graph(tx, tenant_id) if links is None else links
    return Calendar.of(links, name, partial(spec_named, tx, tenant_id))


def spec_of(tx: Transaction, run: Run) -> TaskSpec:
    """The revision that the run was admitted with or, for an unapproved task, the pending one."""
    spec = revision(tx, run.tenant_id, run.digest or run.pending_digest or "").spec
    return as_tried(spec, run.try_options) if run.try_options else spec


def of_run(tx: Transaction, run: Run) -> Task | None:
    """The task whose approval the run needs."""
    if run.is_try and run.digest:
        return Task.for_try(run.tenant_id, run.task, run.digest, run.actor)
    return find(tx, run.tenant_id, run.task)


def _is(tenant_id: str, name: str) -> sa.ColumnElement[bool]:
    return sa.and_(tasks.c.tenant_id == tenant_id, tasks.c.name == name)
