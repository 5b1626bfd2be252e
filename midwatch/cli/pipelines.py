"""Commands: `retry`, `backfill` and `webhook`."""

import sys
from collections.abc import Iterator
from datetime import date
from typing import Annotated

import typer

from midwatch.cli import run_text
from midwatch.cli.framework import Invocation, RunId, TaskName, command, local_time, say, table
from midwatch.cli.runs import Detach, Params, follow, parse_params
from midwatch.model.errors import Conflict, Invalid
from midwatch.model.pipelines.views import (
    MAX_PARALLEL,
    BackfillPlan,
    BackfillStatus,
    BackfillView,
    summary,
)
from midwatch.model.runs.run import Record
from midwatch.model.units import pluralize

app = typer.Typer()

_BAR_WIDTH = 30


@command(app, failure=run_text.FAILURE, example="midwatch retry 7k2m9qx4c1vd")
def retry(cli: Invocation, run: RunId, detach: Detach = False) -> None:
    """Run a task again for the same time and params.

    The tasks that were skipped after it then follow. Exits as `run` does.
    """
    follow(cli, cli.client.runs.retry(run), detach=detach)


@command(
    app,
    example="midwatch backfill report --from 2027-01-01 --to 2027-01-31 --dry-run\n"
    "midwatch backfill report --cancel",
)
def backfill(
    cli: Invocation,
    task: TaskName,
    first: Annotated[str | None, typer.Option("--from", metavar="DATE", help="First day.")] = None,
    last: Annotated[str | None, typer.Option("--to", metavar="DATE", help="Last day.")] = None,
    parallel: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_PARALLEL, help="Due times at once.")
    ] = 1,
    rerun: Annotated[bool, typer.Option("--rerun", help="Also repeat successes.")] = False,
    param: Params = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only count the runs, and the quota they need.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Print its id and return.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the one under way.")] = False,
) -> None:
    """Run the past due times that have no success.

    It runs on the server, oldest first, and goes on if this command ends. Exits with 1 unless
    every due time succeeded.
    """
    if cancel and dry_run:
        raise typer.BadParameter("--cancel has no dry run; give one of the two.")
    if cancel:
        return _cancel(cli, task)
    if first is None or last is None:
        raise typer.BadParameter("give the days with --from and --to.")
    days, params, backfills = (_day(first), _day(last)), parse_params(param), cli.client.backfills
    if dry_run:
        return cli.show(backfills.plan(task, *days, rerun=rerun, params=params), _plan)
    started = backfills.start(task, *days, parallel=parallel, rerun=rerun, params=params)
    if detach:
        return cli.show(started, lambda started: [started["id"]])
    ended = _watch(cli, started)
    cli.show(backfills.wait(started["id"]), _table)
    say(summary(ended) if ended["total"] else "Nothing to run: no due time lacks a success.")
    raise typer.Exit(ended["succeeded"] < ended["total"])


@command(app, example="midwatch webhook deploy-report\nmidwatch webhook deploy-report --rotate")
def webhook(
    cli: Invocation,
    task: TaskName,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Make a new secret. The old one stops working.")
    ] = False,
) -> None:
    """Show the URL and secret that start a task."""
    cli.show(cli.client.tasks.webhook(task, rotate=rotate), lambda hook: table((), hook.items()))


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise Invalid(f"{text!r} is not a date; write it like 2027-01-31.") from None


def _cancel(cli: Invocation, task: str) -> None:
    found = cli.client.backfills.list(task)
    going = [each for each in found if each["status"] == BackfillStatus.RUNNING or each["running"]]
    if not going:
        raise Conflict(f"No backfill of {task} is under way; there is nothing to cancel.")
    cancelled = [cli.client.backfills.cancel(each["id"]) for each in going]
    cli.show(cancelled[0], lambda _: map(summary, cancelled))


def _watch(cli: Invocation, state: BackfillView) -> BackfillView:
    has_bar = sys.stderr.isatty() and state["total"]
    try:
        for state in cli.client.backfills.progress(state["id"]):  # noqa: B020
            if has_bar:
                print(f"\r{_bar(state)}\x1b[K", end="", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        say(
            "\nThe backfill goes on. The same command shows it again, and "
            f"`midwatch backfill {state['task']} --cancel` ends it."
        )
        raise typer.Exit(130) from None
    if has_bar:
        say("")
    return state


def _bar(state: BackfillView) -> str:
    done, total = state["succeeded"] + state["failed"], state["total"]
    failed = f", {state['failed']} failed" if state["failed"] else ""
    return f"[{'#' * (_BAR_WIDTH * done // total):-<{_BAR_WIDTH}}] {done} of {total}{failed}"


def _plan(plan: BackfillPlan) -> Iterator[str]:
    times, left = plan["times"], plan["runs_left"]
    span = f", from {local_time(times[0])} to {local_time(times[-1])}" if times else ""
    yield f"{plan['count']} of {plan['due']} due times would run{span}."
    quota = "The tier has no monthly limit."
    if left is not None:
        quota = f"{pluralize(left, 'is', 'are')} left this month."
    yield f"That takes up to {pluralize(plan['runs'], 'run')}. {quota}"


def _table(records: list[Record]) -> list[str]:
    rows = ((local_time(r["scheduled_for"]), r["id"], run_text.state(r)) for r in records)
    return table(("for", "run", "status"), rows)
