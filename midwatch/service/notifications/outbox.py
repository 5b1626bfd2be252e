"""The outbox. A notification is queued in the transaction of its event, and delivered later."""

from midwatch.model.names import nearest
from midwatch.model.notifications import (
    COALESCE_WINDOW,
    Text,
    denied_text,
    failed_text,
    overlap_text,
    recovered_text,
    refused_text,
)
from midwatch.model.runs.run import Reason, Status, Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import notifications, run_stats, runs, tasks
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.context import Context


def enqueue(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    *,
    kind: str,
    title: str,
    body: str,
    run: Run | None = None,
    coalesce_key: str | None = None,
    all_channels: bool = False,
) -> None:
    """Queue plain text for the channels that the run's task names, or else for all the tenant's.

    A link to the run is added. Of notifications with the same coalescing key, the first is sent at
    once. The rest are sent an hour later as one: the newest, with their count.
    """
    if run and run.is_try:  # Its author is watching it.
        return
    now = ctx.now()
    content = {"kind": kind, "title": title, "body": body, "run_id": run.id if run else None}
    for channel in _channels_for(tx, tenant_id, None if all_channels else run):
        last = notifications.latest(tx, tenant_id, channel, coalesce_key) if coalesce_key else None
        if last and last.send_at and not last.tries:
            notifications.update(tx, last.id, events=last.events + 1, **content)
            continue
        last_sent = (last.sent_at or now) if last else None
        notifications.add(
            tx,
            tenant_id=tenant_id,
            channel=channel,
            coalesce_key=coalesce_key,
            posted_at=now,
            send_at=max(now, last_sent + COALESCE_WINDOW) if last_sent else now,
            **content,
        )


def run_ended(ctx: Context, tx: Transaction, run: Run) -> None:
    """Queue the notifications for a run that has ended. Pass the run as it was settled."""

    def queue(kind: str, text: Text, key: str | None, link: Run = run) -> None:
        title, body = text
        enqueue(
            ctx, tx, run.tenant_id, kind=kind, title=title, body=body, run=link, coalesce_key=key
        )

    if run.backfill or run.is_try or not notifications.channels_of(tx, run.tenant_id):
        return  # A backfill sends one summary.
    failure_key = _failure_key(run.task, run.reason)
    if run.status is Status.FAILED or run.reason is Reason.TERMINATED:
        queue("failed", failed_text(run.task, run.reason, run.message, run.attempt), failure_key)
    elif run.status is Status.REFUSED and _unattended(run):
        queue("refused", refused_text(run.task, run.reason, run.message), failure_key)
    elif run.reason is Reason.OVERLAP and (earlier := runs.overlapping(tx, run)):
        blocker = earlier[0]
        queue("skipped", overlap_text(run.task, blocker.id), f"overlap:{run.task}", blocker)
    elif run.status is Status.SUCCEEDED and (failures := run_stats.failure_streak(tx, run)):
        # A held-back repeat must not follow the recovery, and the next failure is sent at once.
        keys = [_failure_key(run.task, reason) for reason in (None, *Reason)]
        notifications.end_coalescing(tx, run.tenant_id, keys)
        queue("recovered", recovered_text(run.task, failures), None)
    if run.egress_denied:
        queue("denied", denied_text(run.task, run.egress_denied), f"denied:{run.task}")


def channel_warnings(tx: Transaction, tenant_id: str, spec: TaskSpec) -> list[str]:
    known = [channel.name for channel in notifications.channels_of(tx, tenant_id)]
    warnings = []
    named = {"notify": spec.notify, "deliver": spec.deliver and spec.deliver.to}
    for key, name in ((key, name) for key, names in named.items() for name in names or ()):
        if name not in known:
            guess = nearest(name, known)
            remedy = f"did you mean {guess}?" if guess else f"run `midwatch channel add {name}`."
            warnings.append(f"`{key}` names the channel {name}, which does not exist; {remedy}")
    if spec.deliver and spec.deliver.to is None and not known:
        warnings.append("There is no channel to `deliver` to; run `midwatch channel add NAME`.")
    elif spec.schedule and spec.notify is None and not known:
        warnings.append(
            "It has a schedule but no channel, so nobody will hear if it fails; add one with "
            "`midwatch channel add NAME`."
        )
    return warnings


def _channels_for(tx: Transaction, tenant_id: str, run: Run | None) -> list[str]:
    names = [channel.name for channel in notifications.channels_of(tx, tenant_id)]
    has_spec = run and (run.digest or run.pending_digest)
    chosen = tasks.spec_of(tx, run).notify if run and has_spec else None
    if chosen is None:
        return names
    # If every channel that the task names is gone, notify all channels rather than none.
    return [name for name in names if name in chosen] or (names if chosen else [])


def _failure_key(task: str, reason: Reason | None) -> str:
    return f"trouble:{task}:{reason}"  # Stored in the outbox, so the prefix cannot change.


def _unattended(run: Run) -> bool:
    """False for a run requested to start at once, whose caller sees the refusal directly."""
    return run.trigger is not Trigger.API or run.scheduled_for is not None
