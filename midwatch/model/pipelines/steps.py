"""What follows in a pipeline run when one of its runs has ended."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from midwatch.model.pipelines.graph import Graph
from midwatch.model.runs.run import OPEN, Reason, Status


class Result(Protocol):
    """The fields of a run that these rules read."""

    @property
    def status(self) -> Status: ...
    @property
    def reason(self) -> Reason | None: ...


@dataclass(frozen=True)
class Step:
    task: str
    blocked_by: str | None = None  # A parent that will not succeed. With none, the task starts.


class _State(Enum):
    EXPECTED = auto()  # It has no run yet, and may still get one.
    RUNNING = auto()  # It has an open run, or gets one when its ancestors' runs succeed.
    SUCCEEDED = auto()
    FAILED = auto()  # It did not succeed, or will get no run.


def next_steps(
    graph: Graph, ended: str, latest: Mapping[str, Result], expected: Callable[[str], bool]
) -> Iterator[Step]:
    """The tasks to start or to skip, parents first.

    `latest` has each task's newest run in the pipeline run. `expected` says whether a root that has
    none may still get one.
    """
    graph = graph.with_links({ended: ()})
    states: dict[str, _State] = {}
    changed = {ended}
    # If another run took this one's place, that run starts the followers. So those with no other
    # parent get no skipped run.
    displaced = latest[ended].reason in (Reason.OVERLAP, Reason.REPLACED)
    silent = {ended} if displaced else set()
    for task in graph.in_order(graph.with_ancestors(*graph.with_descendants(ended))):
        parents, run = graph.parents(task), latest.get(task)
        above = {states[parent] for parent in parents}
        if run or parents:
            states[task] = _state(run, above)
        else:
            states[task] = _State.EXPECTED if expected(task) else _State.FAILED
        if changed.isdisjoint(parents):
            continue
        if above == {_State.SUCCEEDED}:
            states[task] = _State.RUNNING
            yield Step(task)
        elif _State.FAILED in above and not (run and run.reason is Reason.UPSTREAM):
            states[task] = _State.FAILED
            changed.add(task)
            if len(parents) == 1 and parents[0] in silent:
                silent.add(task)
            else:
                failed = (parent for parent in parents if states[parent] is _State.FAILED)
                yield Step(task, min(failed, key=lambda parent: parent not in changed))


def frontier(graph: Graph, task: str, latest: Mapping[str, Result]) -> list[str]:
    """The tasks to start so that this one runs, without repeating an ancestor's success."""
    needed, starts = [task], []
    for name in needed:
        lacking = [parent for parent in graph.parents(name) if not _succeeded(latest.get(parent))]
        needed += [parent for parent in lacking if parent not in needed]
        if not lacking and not (name in latest and latest[name].status in OPEN):
            starts.append(name)
    # Leave out descendants of the other starts: they will run as followers.
    followers = (follower for start in starts for follower in graph.followers(start))
    return sorted(set(starts) - graph.with_descendants(*followers))


def backfill_starts(
    graph: Graph, task: str, latest: Mapping[str, Result], rerun: bool
) -> list[str] | None:
    """The tasks to start for one due time. None while the task or an ancestor has an open run."""
    with_runs = graph.with_ancestors(task) & latest.keys()
    if any(latest[name].status in OPEN for name in with_runs):
        return None
    if rerun:
        return graph.roots(task)
    idle = {name for name in with_runs if latest[name].reason is Reason.NOTHING_TO_DO}
    return [name for name in frontier(graph, task, latest) if name not in idle]


def _succeeded(run: Result | None) -> bool:
    return run is not None and run.status is Status.SUCCEEDED


def _state(run: Result | None, above: set[_State]) -> _State:
    if run and run.status in OPEN:
        return _State.RUNNING
    if _State.RUNNING in above and _State.FAILED not in above:
        return _State.RUNNING
    if run:
        return _State.SUCCEEDED if _succeeded(run) else _State.FAILED
    waits = _State.EXPECTED in above and _State.FAILED not in above
    return _State.EXPECTED if waits else _State.FAILED
