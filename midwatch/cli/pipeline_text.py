"""A pipeline run at a terminal."""

from collections.abc import Iterator

import typer

from midwatch.cli import run_text
from midwatch.cli.framework import Invocation, say, table
from midwatch.model.errors import Conflict
from midwatch.model.pipelines.graph import Graph
from midwatch.model.pipelines.views import PipelineTask, as_tree
from midwatch.model.runs.run import OPEN, Record


def tree(cli: Invocation, record: Record) -> Iterator[str]:
    """The run's pipeline as lines of a tree. Empty if its task has no parent or follower."""
    if "pipeline" in record and len((found := cli.client.runs.pipeline(record["id"]))["tasks"]) > 1:
        yield from ("", f"Pipeline {found['id']}:")
        yield from table((), (_row(branch, node) for branch, node in as_tree(found)))


def wait_for_turn(cli: Invocation, first: Record, task: str) -> Record:
    """Wait for the runs before that task's, and give its record."""
    try:
        while True:
            nodes = {node["task"]: node for node in cli.client.runs.pipeline(first["id"])["tasks"]}
            graph = Graph({name: node["after"] for name, node in nodes.items()})
            before = graph.with_ancestors(*graph.parents(task))
            started = filter(None, (nodes[name]["run"] for name in graph.in_order(before)))
            if not (going := [run for run in started if run["status"] in OPEN]):
                break
            for run in map(cli.client.runs.wait, (run["id"] for run in going)):
                say(f"{run['task']}, run {run['id']}: {run_text.state(run)}.")
    except KeyboardInterrupt:
        say(f"\nThe pipeline goes on; `midwatch show {first['id']}` shows it.")
        raise typer.Exit(130) from None
    if task not in nodes or (record := nodes[task]["run"]) is None:
        raise Conflict(f"{task} got no run; `midwatch show {first['id']}` shows why.")
    return record


def _row(branch: str, node: PipelineTask) -> tuple[str, str, str, str]:
    run, joins = node["run"], len(node["after"]) > 1
    return (
        branch + node["task"],
        run_text.state(run) if run else "no run",
        run["id"] if run else "",
        f"after {', '.join(node['after'])}" if joins else "",
    )
