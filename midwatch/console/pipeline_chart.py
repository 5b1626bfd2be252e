"""A pipeline run as layers of tasks, with the edges between each layer and the next."""

from statistics import fmean
from typing import NamedTuple

from midwatch.console.charts import Interval, share
from midwatch.model.pipelines.views import Pipeline, PipelineTask


class Layer(NamedTuple):
    edges: list[Interval]  # From the layer before. Each end is in percent across its layer.
    cells: list[PipelineTask | None]  # None where an edge passes through to a later layer.


def layers(pipeline: Pipeline) -> list[Layer]:
    nodes = {node["task"]: node for node in pipeline["tasks"]}
    depth: dict[str, int] = {}
    parents: dict[str, list[str]] = {}
    for task, node in nodes.items():  # Parents come first, except in a cycle, which this breaks.
        parents[task] = [name for name in node["after"] if name in depth]
        depth[task] = 1 + max((depth[name] for name in parents[task]), default=-1)
    needed_until = {
        name: depth[task] for task in sorted(nodes, key=depth.__getitem__) for name in parents[task]
    }
    found, places = [], dict[str, float]()
    for level in range(max(depth.values()) + 1):
        sources = {task: parents[task] for task in nodes if depth[task] == level}
        sources |= {task: [task] for task in places if needed_until.get(task, 0) > level}
        # Each cell goes near its parents, so that few edges cross.
        middles = {
            task: fmean([places[n] for n in names] or [0]) for task, names in sources.items()
        }
        order = sorted(sources, key=middles.__getitem__)
        before, places = places, {task: share(n + 0.5, len(order)) for n, task in enumerate(order)}
        edges = [Interval(before[name], places[task]) for task in order for name in sources[task]]
        found.append(Layer(edges, [nodes[t] if depth[t] == level else None for t in order]))
    return found
