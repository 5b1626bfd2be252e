"""The rules for followers and joins, on random graphs whose runs end in any order."""

from collections import Counter
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from midwatch.model.pipelines.graph import Graph
from midwatch.model.pipelines.steps import frontier, next_steps
from midwatch.model.runs.run import Reason, Status

TASKS = "abcdefg"


@dataclass(frozen=True)
class Result:
    status: Status
    reason: Reason | None = None


@st.composite
def graphs(draw):
    earlier = {task: st.sets(st.sampled_from(TASKS[:n])) for n, task in enumerate(TASKS) if n}
    return Graph({task: sorted(draw(parents)) for task, parents in earlier.items()})


def play(data, graph, latest, arriving, failing):
    """These tasks get their runs, and all runs end, in any order. Counts each task's new runs."""
    made, arriving = Counter(arriving), set(arriving)
    while ready := arriving | {task for task, run in latest.items() if run.status == "running"}:
        task = data.draw(st.sampled_from(sorted(ready)))
        if task in arriving:
            arriving.remove(task)
            latest[task] = Result(Status.RUNNING)
            continue
        latest[task] = Result(Status.FAILED if task in failing else Status.SUCCEEDED)
        for step in list(next_steps(graph, task, latest, expected=lambda _: True)):
            made[step.task] += 1
            skipped = Result(Status.SKIPPED, Reason.UPSTREAM)
            latest[step.task] = skipped if step.blocked_by else Result(Status.RUNNING)
    return made


@given(graphs(), st.sets(st.sampled_from(TASKS), max_size=3), st.data())
def test_each_task_gets_one_record_and_resuming_repeats_no_success(graph, failing, data):
    latest = {}
    roots = [task for task in TASKS if not graph.parents(task)]
    assert play(data, graph, latest, roots, failing) == Counter(TASKS)
    lacking = graph.with_descendants(*failing)
    assert {task for task, run in latest.items() if run.status != "succeeded"} == lacking

    starts = {first for task in lacking for first in frontier(graph, task, latest)}
    assert play(data, graph, latest, starts, failing=()) == Counter(lacking)
    assert {run.status for run in latest.values()} == {"succeeded"}
