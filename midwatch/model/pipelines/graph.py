"""The graph that the `after` keys of a tenant's tasks make."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from midwatch.model.errors import Invalid

Parents = Callable[[str], Sequence[str]]


class BadLink(Invalid):
    """The `after` of this task cannot stay as it is."""

    def __init__(self, task: str, message: str) -> None:
        super().__init__(message)
        self.task = task


class Graph:
    """Tasks and their parents. It can have a cycle while some tasks are not yet approved."""

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self._parents = parents
        self._followers = defaultdict[str, list[str]](list)
        for task, names in parents.items():
            for name in names:
                self._followers[name].append(task)

    def parents(self, task: str) -> Sequence[str]:
        return self._parents.get(task, ())

    def followers(self, task: str) -> Sequence[str]:
        return sorted(self._followers.get(task, ()))

    def with_ancestors(self, *tasks: str) -> set[str]:
        return _reachable(tasks, self.parents)

    def with_descendants(self, *tasks: str) -> set[str]:
        return _reachable(tasks, self.followers)

    def connected_to(self, task: str) -> set[str]:
        return _reachable([task], lambda name: [*self.parents(name), *self.followers(name)])

    def roots(self, task: str) -> list[str]:
        """The tasks with no parent that this one depends on, or the task itself if it is a root."""
        return sorted(name for name in self.with_ancestors(task) if not self.parents(name))

    def with_links(self, parents: Mapping[str, Sequence[str]]) -> "Graph":
        return Graph({**self._parents, **parents})

    def in_order(self, tasks: set[str]) -> list[str]:
        """Parents first. Tasks in or after a cycle are left out."""
        sorter = TopologicalSorter({task: tasks.intersection(self.parents(task)) for task in tasks})
        with suppress(CycleError):
            sorter.prepare()
        order = []
        while ready := sorted(sorter.get_ready()):
            order += ready
            sorter.done(*ready)
        return order


def check_no_cycle(parents: Parents, tasks: Iterable[str]) -> None:
    """Refuse a cycle of `after` that is reachable from one of these tasks."""
    links, pending = dict[str, Sequence[str]](), list(tasks)
    for task in pending:
        if task not in links:
            links[task] = parents(task)
            pending += links[task]
    try:
        TopologicalSorter(links).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        message = f"`after` forms a cycle ({' -> '.join(cycle)}); remove one of these links."
        raise BadLink(cycle[0], message) from None


def _reachable(first: Iterable[str], neighbours: Parents) -> set[str]:
    seen = set(first)
    pending = list(seen)
    for task in pending:
        new = set(neighbours(task)) - seen
        seen |= new
        pending += new
    return seen
