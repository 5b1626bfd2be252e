"""Finds the runs that follow when a run has ended."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from midwatch.model.pipelines.steps import next_steps
from midwatch.model.runs.run import Outcome, Reason, Status, Trigger
from midwatch.records import pipelines, schedules, tasks
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.runs.lifecycle import NewRun

Skip = Callable[[NewRun, Outcome], Run]


def to_start(tx: Transaction, ended: Run, skip: Skip) -> Iterator[NewRun]:
    """The followers that can start now. Those that no longer can are passed to `skip`."""
    graph = tasks.graph(tx, ended.tenant_id)
    if not graph.followers(ended.task):
        return
    if ended.superseded and ended.status is not Status.SUCCEEDED:
        return  # Its task's newer run for that time decides what is skipped.
    latest = pipelines.latest_with(tx, graph, ended) | {ended.task: ended}
    expected = partial(_may_still_run, tx, ended, _is_scheduled(latest))
    for step in list(next_steps(graph, ended.task, latest, expected)):
        parents = [latest[name] for name in graph.parents(step.task) if name in latest]
        follower = _follower(tx, step.task, ended, parents or [ended])
        if step.blocked_by is None:
            yield follower
        else:
            why = _why_skipped(step.task, step.blocked_by, latest.get(step.blocked_by))
            latest[step.task] = skip(follower, Outcome(Status.SKIPPED, Reason.UPSTREAM, why))


def _follower(tx: Transaction, task: str, ended: Run, parents: list[Run]) -> NewRun:
    follower = NewRun(
        ended.tenant_id,
        task,
        Trigger.AFTER,
        f"run {ended.id}",
        params={name: value for run in parents for name, value in run.params.items()},
        pipeline=ended.pipeline,
        logical_time=ended.logical_time,
        logical_date=parents[0].logical_date,
        waits_turn=any(run.waits_turn for run in parents),
        backfill=ended.backfill,
        causes=ended.causes,
    )
    # A join starts from the head, which has the changes of all its parents.
    if (
        parents == [ended]
        and tasks.spec_named(tx, ended.tenant_id, task).workspace == ended.workspace
    ):
        return replace(follower, base_version=ended.version)
    return follower


def _why_skipped(task: str, parent: str, run: Run | None) -> str:
    if run:
        return f"It runs after {parent}, whose run {run.id} did not succeed."
    return (
        f"It runs after {parent}, which has no run in this pipeline; "
        f"`midwatch run {task} --pipeline` starts all that it depends on."
    )


def _is_scheduled(latest: dict[str, Run]) -> bool:
    return any(run.trigger is Trigger.SCHEDULE for run in latest.values())


def _may_still_run(tx: Transaction, ended: Run, scheduled: bool, root: str) -> bool:
    """A root joins the pipeline run if it is due at that time, or if someone runs it for that time.

    One that is due at other times only is awaited too, so that the join gets no record.
    """
    if ended.logical_time is None:
        return False
    if not scheduled:
        return True
    state = schedules.state(tx, ended.tenant_id, root)
    if state is None or state.schedule is None:
        return False
    return not (state.paused and state.schedule.is_due(ended.logical_time))
