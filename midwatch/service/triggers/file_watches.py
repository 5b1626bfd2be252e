"""File triggers. A task's watch holds the last version that it has seen, so it misses none."""

from dataclasses import dataclass, field, replace

from midwatch.model.errors import OverLimit
from midwatch.model.files.tree import EMPTY, diff
from midwatch.model.files.version import Version
from midwatch.model.runs.run import Trigger
from midwatch.model.task import TaskSpec
from midwatch.model.triggers import files
from midwatch.records import runs, tasks, tenants, triggers, versions
from midwatch.records.database import Transaction
from midwatch.records.tasks import Task
from midwatch.records.triggers import Watch
from midwatch.service import events
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated
from midwatch.service.billing import quota
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import lifecycle
from midwatch.service.runs.lifecycle import NewRun
from midwatch.service.workspaces.store import Store


@dataclass
class _Changes:
    paths: set[bytes] = field(default_factory=set)
    # For each version that counts, the file-triggered tasks whose runs led to it.
    chains: list[list[str]] = field(default_factory=list)
    loop: list[str] | None = None


def update(tx: Transaction, task: Task, approved: TaskSpec | None) -> None:
    """Watch what the task's approved revision says, from the present head on."""
    if approved is None or not approved.triggers.files:
        triggers.remove_watch(tx, task.tenant_id, task.name)
        return
    old = triggers.watch(tx, task.tenant_id, task.name)
    if old is None or old.workspace != approved.workspace:
        head = versions.head(tx, task.tenant_id, approved.workspace)
        seen = head.number if head else 0
        triggers.put_watch(tx, Watch(task.tenant_id, task.name, approved.workspace, seen))


def start_runs(ctx: Context) -> None:
    """Periodic: start a run of each task whose watched files have changed."""
    with ctx.db.read() as tx:
        watches = triggers.watches_with_new_versions(tx)
    for watch in watches:
        with isolated(tenant_id=watch.tenant_id, task=watch.task):
            _check(ctx, watch)


def _check(ctx: Context, watch: Watch) -> None:
    with ctx.db.read() as tx:
        if runs.open_of(tx, watch.tenant_id, task=watch.task, trigger=Trigger.FILES):
            return  # What changes during a run goes to the next one.
        spec = tasks.spec_named(tx, watch.tenant_id, watch.task)
        known = versions.starting_at(tx, watch.tenant_id, watch.workspace, watch.seen)
    new = [version for version in known if version.number > watch.seen]
    if not files.burst_is_over(new[0].time, new[-1].time, ctx.now()):
        return
    changes = _changes(ctx, watch, spec, known)
    with ctx.db.write(watch.tenant_id) as tx:
        if triggers.watch(tx, watch.tenant_id, watch.task) != watch:
            return  # Another worker was quicker.
        if changes.chains and not _queue_has_room(ctx, tx, watch.tenant_id):
            return  # The run would be refused, and its changes missed.
        triggers.put_watch(tx, replace(watch, seen=new[-1].number))
        if changes.chains:
            run = lifecycle.enqueue(ctx, tx, _run_for(watch, min(changes.chains, key=len)))
            events.store(ctx, tx, run, files.event(new[-1].number, changes.paths))
        elif changes.loop:
            _report_loop(ctx, tx, watch, changes.loop)


def _queue_has_room(ctx: Context, tx: Transaction, tenant_id: str) -> bool:
    try:
        quota.check_queue(ctx, tx, tenants.get(tx, tenant_id), adding=1)
    except OverLimit:
        return False
    return True


def _changes(ctx: Context, watch: Watch, spec: TaskSpec, known: list[Version]) -> _Changes:
    trees, globs, found = Store(ctx, watch.tenant_id).trees, files.watched(spec), _Changes()
    if known[0].number > max(watch.seen, 1):
        found.chains.append([])  # The version last seen was pruned, so anything may have changed.
        found.paths = files.touched(globs, diff(trees, EMPTY, known[0].root))
    roots = [EMPTY, *(version.root for version in known)]
    for before, version in zip(roots, known, strict=False):
        if version.number == watch.seen:
            continue
        with ctx.db.read() as tx:
            author = runs.find(tx, id=version.run_id) if version.run_id else None
        if author and author.task == watch.task:
            continue
        if paths := files.touched(globs, diff(trees, before, version.root)):
            chain = (author and author.causes) or []
            found.paths |= paths
            if chain.count(watch.task) < files.MAX_ROUNDS:
                found.chains.append(chain)
            else:
                found.loop = chain
    return found


def _run_for(watch: Watch, chain: list[str]) -> NewRun:
    return NewRun(
        watch.tenant_id,
        watch.task,
        Trigger.FILES,
        audit_log.SYSTEM,
        waits_turn=True,
        has_event=True,
        causes=[*chain, watch.task],
    )


def _report_loop(ctx: Context, tx: Transaction, watch: Watch, chain: list[str]) -> None:
    detail = {"task": watch.task, "chain": chain}
    audit_log.record(ctx, tx, watch.tenant_id, audit_log.SYSTEM, "trigger.loop", detail)
    outbox.enqueue(
        ctx,
        tx,
        watch.tenant_id,
        kind="loop",
        title=f"{watch.task} was not started again",
        body=f"These runs started each other by changing files: {', '.join(chain)}. Narrow "
        "`triggers.files` or `write`, so that they do not form a loop.",
        coalesce_key=f"loop:{watch.task}",
    )
