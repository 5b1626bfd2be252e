"""The runs of a pipeline run, and of a logical time."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from midwatch.model.pipelines.graph import Graph
from midwatch.model.runs.run import Reason, Status
from midwatch.records import runs, statements
from midwatch.records.database import Transaction
from midwatch.records.runs import Run

_run = runs.runs.c
_WENT_WELL = (_run.status == Status.SUCCEEDED) | (_run.reason == Reason.NOTHING_TO_DO)
_SUCCESSES = sa.select(_run.id).where(runs.NOT_A_TRY, _WENT_WELL)


def at_time(tx: Transaction, tenant_id: str, tasks: Collection[str], time: datetime) -> list[str]:
    """The pipeline runs in which these tasks stand for that time, the most recently used first.

    There are several if the tasks were linked only after they had run.
    """
    query = sa.select(_run.queued_at, _run.pipeline).filter_by(
        tenant_id=tenant_id, logical_time=time
    )
    rows = statements.among(tx, query.where(runs.NOT_A_TRY), _run.task, tasks)
    return [*dict.fromkeys(row.pipeline for row in sorted(rows, reverse=True))]


def latest_runs(tx: Transaction, *pipelines: str) -> dict[str, Run]:
    """Each task's newest run in these pipeline runs."""
    found = (
        run for each in pipelines for run in runs.matching(tx, pipeline=each, superseded=False)
    )
    return {run.task: run for run in sorted(found, key=lambda run: run.queued_at)}


def latest_with(tx: Transaction, graph: Graph, run: Run) -> dict[str, Run]:
    """Each task's newest run among those that belong together with this one."""
    if run.logical_time is None or run.is_try:
        return latest_runs(tx, run.pipeline)
    linked = graph.connected_to(run.task)
    return latest_runs(tx, *at_time(tx, run.tenant_id, linked, run.logical_time))


def supersede(tx: Transaction, pipeline: str, task: str) -> None:
    tx.execute(sa.update(runs.runs).filter_by(pipeline=pipeline, task=task).values(superseded=True))


def has_success(tx: Transaction, tenant_id: str, task: str, time: datetime) -> bool:
    """A run that had nothing to do counts as a success."""
    found = statements.first(tx, _SUCCESSES, tenant_id=tenant_id, task=task, logical_time=time)
    return found is not None
