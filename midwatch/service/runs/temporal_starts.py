"""The run for a workflow that was started in Temporal: by a schedule, a backfill or a person."""

from dataclasses import replace
from datetime import datetime

from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.run import Trigger
from midwatch.model.taskfile.validate import check_params
from midwatch.records import tasks
from midwatch.records.database import Transaction
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.runs import backfill_progress, requests, scheduled
from midwatch.service.runs.lifecycle import NewRun


def new_run(ctx: Context, tx: Transaction, tenant_id: str, request: Request) -> NewRun | None:
    """None if a schedule fired for a time that is not due, or that needs no other run."""
    started = datetime.fromisoformat(request.queued_at) if request.queued_at else None
    new = NewRun(tenant_id, request.task, Trigger.TEMPORAL, audit_log.TEMPORAL)
    if request.alarm_time:
        due, task = datetime.fromisoformat(request.alarm_time), tasks.find(tx, tenant_id, new.task)
        match scheduled.classify(ctx, tx, task, due, started) if task else "ignore":
            case "ignore":
                return None
            case "due":
                new = scheduled.run_for(tenant_id, new.task, due)
            case "backfill":
                new = backfill_progress.adopt(ctx, tx, tenant_id, new.task, due)
    elif request.for_time:
        new = requests.standing_for(ctx, tx, new, request.for_time)
    check_params(tasks.spec_named(tx, tenant_id, new.task), request.params)
    return replace(new, params=request.params, queued_at=started)
