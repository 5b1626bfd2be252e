"""The runs of a pipeline run, and of a logical time."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from midwatch.model.runs.run import Reason, Status
from midwatch.records import runs, statements
from midwatch.records.database import Transaction
from midwatch.records.runs import Run

_run = runs.runs.c
_WENT_WELL = (_run.status == Status.SUCCEEDED) | (_run.reason == Reason.NOTHING_TO_DO)


def latest_runs(tx: Transaction, pipeline: str) -> dict[str, Run]:
    return {run.task: run for run in runs.matching(tx, pipeline=pipeline, superseded=False)}


def find(tx: Transaction, tenant_id: str, tasks: Collection[str], time: datetime) -> str | None:
    """The pipeline run in which one of these tasks stands for that time."""
    query = sa.select(_run.queued_at, _run.pipeline).filter_by(
        tenant_id=tenant_id, logical_time=time
    )
    rows = statements.among(tx, query.where(runs.NOT_A_TRY), _run.task, tasks)
    return max(rows).pipeline if rows else None


def supersede(tx: Transaction, pipeline: str, task: str) -> None:
    tx.execute(sa.update(runs.runs).filter_by(pipeline=pipeline, task=task).values(superseded=True))


def successful_times(
    tx: Transaction, tenant_id: str, task: str, first: datetime, last: datetime
) -> set[datetime]:
    """A run that had nothing to do counts as a success."""
    query = (
        sa.select(_run.logical_time).filter_by(tenant_id=tenant_id, task=task).where(runs.NOT_A_TRY)
    )
    return set(tx.scalars(query.where(_run.logical_time.between(first, last), _WENT_WELL)))
