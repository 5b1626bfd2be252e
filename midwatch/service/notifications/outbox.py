"""The outbox. A notice is posted in the transaction of what it tells of, and delivered later."""

from datetime import timedelta

import sqlalchemy as sa

from midwatch.model import notifications as wording
from midwatch.model.names import nearest
from midwatch.model.runs.run import Reason, Status, Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import notifications as outbox
from midwatch.records import runs, tasks
from midwatch.records.database import Transaction
from midwatch.records.notifications import notices
from midwatch.records.runs import Run
from midwatch.service.context import Context


def post(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    *,
    kind: str,
    title: str,
    body: str,
    run: Run | None = None,
    fold: str | None = None,
    everyone: bool = False,
) -> None:
    """Queue plain text for the channels that the run's task names, or else for all the tenant's.

    A link to the run is added. Of notices with the same `fold`, the first goes out at once; the
    rest become one, the newest with their number, an hour after it.
    """
    now = ctx.now()
    content = {"kind": kind, "title": title, "body": body, "run_id": run.id if run else None}
    for channel in _audience(tx, tenant_id, None if everyone else run):
        earlier = outbox.where(tx, _folded(tenant_id, fold), notices.c.channel == channel)
        last = earlier[-1] if earlier else None
        if last and last.send_at and not last.tries:
            outbox.update(tx, notices.c.id == last.id, events=last.events + 1, **content)
            continue
        heard_at = (last.sent_at or now) if last else None
        outbox.add(
            tx,
            tenant_id=tenant_id,
            channel=channel,
            fold=fold,
            posted_at=now,
            send_at=max(now, heard_at + wording.FOLD) if heard_at else now,
            **content,
        )


def run_ended(ctx: Context, tx: Transaction, run: Run) -> None:
    """Post what the run's owner should hear of. Call it with the run as it was settled."""

    def tell(kind: str, words: wording.Wording, fold: str | None) -> None:
        title, body = words
        post(ctx, tx, run.tenant_id, kind=kind, title=title, body=body, run=run, fold=fold)

    if not outbox.channels_of(tx, run.tenant_id):
        return
    trouble = _trouble(run.task, run.reason)
    if run.status is Status.FAILED or run.reason is Reason.TERMINATED:
        tell("failed", wording.failed(run.task, run.reason, run.message, run.attempt), trouble)
    elif run.status is Status.REFUSED and _unattended(run):
        tell("refused", wording.refused(run.task, run.reason, run.message), trouble)
    elif run.status is Status.SUCCEEDED and (failures := _failures_before(tx, run)):
        _forget_trouble(tx, run)
        tell("recovered", wording.recovered(run.task, failures), None)
    if run.egress_denied:
        tell("denied", wording.denied(run.task, run.egress_denied), f"denied:{run.task}")


def channel_warnings(tx: Transaction, tenant_id: str, spec: TaskSpec) -> list[str]:
    known = [channel.name for channel in outbox.channels_of(tx, tenant_id)]
    warnings = []
    for name in spec.notify or ():
        if name not in known:
            guess = nearest(name, known)
            remedy = f"did you mean {guess}?" if guess else f"run `midwatch channel add {name}`."
            warnings.append(f"`notify` names the channel {name}, which does not exist; {remedy}")
    if spec.schedule and spec.notify is None and not known:
        warnings.append(
            "It has a schedule but no channel, so nobody will hear if it fails; add one with "
            "`midwatch channel add NAME`."
        )
    return warnings


def _audience(tx: Transaction, tenant_id: str, run: Run | None) -> list[str]:
    names = [channel.name for channel in outbox.channels_of(tx, tenant_id)]
    has_spec = run and (run.digest or run.pending_digest)
    chosen = tasks.spec_of(tx, run).notify if run and has_spec else None
    if chosen is None:
        return names
    # If every channel that the task names is gone, too many hearing is better than nobody.
    return [name for name in names if name in chosen] or (names if chosen else [])


def _folded(tenant_id: str, fold: str | None) -> sa.ColumnElement[bool]:
    return sa.and_(notices.c.tenant_id == tenant_id, notices.c.fold == fold) if fold else sa.false()


def _trouble(task: str, reason: Reason | None) -> str:
    return f"trouble:{task}:{reason}"


def _forget_trouble(tx: Transaction, run: Run) -> None:
    """Repeats that are held back would come after the recovery, and the next failure is news."""
    mine = (
        notices.c.tenant_id == run.tenant_id,
        notices.c.channel.in_([each.name for each in outbox.channels_of(tx, run.tenant_id)]),
        notices.c.fold.in_([_trouble(run.task, reason) for reason in (None, *Reason)]),
    )
    outbox.remove(tx, *mine, notices.c.tries == 0, notices.c.send_at > notices.c.posted_at)
    outbox.update(tx, *mine, fold=None)


def _unattended(run: Run) -> bool:
    """Whoever asks for a run that is to start at once sees a refusal for themselves."""
    return run.trigger is not Trigger.API or run.scheduled_for is not None


def _failures_before(tx: Transaction, run: Run) -> int:
    """How many of the task's runs have failed or been refused since it last succeeded."""
    table = runs.runs.c
    others = (table.tenant_id == run.tenant_id, table.task == run.task, table.id != run.id)
    success = runs.where(tx, *others, table.status == Status.SUCCEEDED, limit=1, newest_first=True)
    refused = (table.status == Status.REFUSED) & (
        (table.trigger != Trigger.API) | table.scheduled_for.is_not(None)
    )
    query = sa.select(sa.func.count()).where(*others, (table.status == Status.FAILED) | refused)
    if success:
        # Runs may end out of order. The bound on `queued_at` only keeps this on the index.
        since = success[0].queued_at - timedelta(days=1)
        query = query.where(table.finished_at > success[0].finished_at, table.queued_at > since)
    return tx.execute(query).scalar_one()
