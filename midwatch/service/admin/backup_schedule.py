"""Keeps the Temporal Schedule of the regular backups in line with the settings.

One host makes the backups: the first that has `backup_to`, for as long as it is alive.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from temporalio import client as temporal

from midwatch.model.runs.temporal_names import TASK_QUEUE
from midwatch.model.schedules.backups import SCHEDULE_ID, WORKFLOW, BackupPlan
from midwatch.model.schedules.temporal_spec import temporal_spec_for
from midwatch.records import backups
from midwatch.records.database import Transaction
from midwatch.service.context import Context
from midwatch.service.runs import scheduler
from midwatch.service.schedules import temporal_schedules

_SCOPE = "backups"


def reconcile(ctx: Context, host_id: str) -> None:
    """Periodic: create, update or remove the schedule, and restore it if Temporal has lost it."""
    plan = _update_plan(ctx, host_id)
    if plan and plan.host_id != host_id:
        return
    found = ctx.temporal.call(partial(temporal_schedules.describe, name=SCHEDULE_ID))
    if plan is None and found:
        ctx.temporal.call(partial(temporal_schedules.delete, name=SCHEDULE_ID))
    elif plan and not (found and plan.sent):
        ctx.temporal.call(partial(_put, plan=plan, now=ctx.now()))
        with ctx.db.write(_SCOPE) as tx:
            if (current := backups.plan(tx)) and current.host_id == host_id:
                backups.put_plan(tx, replace(current, sent=True))


def record(ctx: Context, folder: Path, **results: Any) -> None:
    """Note how a backup went, if it was into the folder of the regular ones."""
    with ctx.db.read() as tx:
        if backups.plan(tx) is None:
            return
    with ctx.db.write(_SCOPE) as tx:
        if (plan := backups.plan(tx)) and plan.folder == str(folder.absolute()):
            backups.put_plan(tx, replace(plan, **results))


def _update_plan(ctx: Context, host_id: str) -> BackupPlan | None:
    with ctx.db.read() as tx:
        if (plan := backups.plan(tx)) == _wanted(ctx, tx, host_id):
            return plan
    with ctx.db.write(_SCOPE) as tx:
        if plan := _wanted(ctx, tx, host_id):
            backups.put_plan(tx, plan)
        else:
            backups.remove_plan(tx)
        return plan


def _wanted(ctx: Context, tx: Transaction, host_id: str) -> BackupPlan | None:
    plan, folder, cron = backups.plan(tx), ctx.settings.backup_to, ctx.settings.backup_schedule
    if plan and plan.host_id != host_id:
        alive = {host.id for host in scheduler.known_hosts(ctx, tx)}
        if folder is None or plan.host_id in alive:
            return plan
    if folder is None:
        return None
    if plan is None or (plan.host_id, plan.folder) != (host_id, str(folder)):
        return BackupPlan(host_id, str(folder), cron, since=ctx.now())
    return plan if plan.cron == cron else replace(plan, cron=cron, since=ctx.now(), sent=False)


async def _put(client: temporal.Client, plan: BackupPlan, now: datetime) -> None:
    wanted = temporal.Schedule(
        action=temporal.ScheduleActionStartWorkflow(
            WORKFLOW, plan.host_id, id=SCHEDULE_ID, task_queue=TASK_QUEUE
        ),
        spec=temporal_schedules.spec_of(temporal_spec_for(plan.schedule, now)),
        policy=temporal.SchedulePolicy(temporal.ScheduleOverlapPolicy.SKIP),
        state=temporal.ScheduleState(f"{plan.schedule.in_words} (UTC)"),
    )
    with suppress(temporal.ScheduleAlreadyRunningError):
        await client.create_schedule(SCHEDULE_ID, wanted)
    handle = client.get_schedule_handle(SCHEDULE_ID)
    await handle.update(lambda _: temporal.ScheduleUpdate(wanted))
    if plan.needs_backup(now):  # At once, so that a wrong folder shows today.
        await handle.trigger(overlap=temporal.ScheduleOverlapPolicy.BUFFER_ONE)
