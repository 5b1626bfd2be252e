"""`try`."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from midwatch.cli import run_text
from midwatch.cli.framework import Invocation, command, say
from midwatch.cli.live_output import Terminal
from midwatch.cli.review import print_rows
from midwatch.cli.review_layout import try_rows
from midwatch.cli.runs import Params, parse_params, stream_output
from midwatch.model.errors import Invalid, MidwatchError, NotFound
from midwatch.model.runs.run import Record, Status
from midwatch.model.text.escape import visible
from midwatch.model.units import pluralize

if TYPE_CHECKING:
    from midwatch.model.runs.tries import Learned

app = typer.Typer()

_NOTICE = (
    "A try commits and delivers nothing. Its network requests are real, with your real secrets, "
    "and it counts as a run."
)
_MAX_FILES, _MAX_LINES = 20, 60  # Of the diff, and of each file in it.


@command(
    app,
    "try",
    failure=run_text.FAILURE,
    example="midwatch try nightly-report\n"
    "midwatch try nightly-report --learn\n"
    "midwatch try nightly-report --shell",
)
def try_task(
    cli: Invocation,
    task: Annotated[str, typer.Argument(metavar="TASK", help="A task of the file.")],
    file: Annotated[
        Path, typer.Option("--file", "-f", metavar="FILE", help="The task file.")
    ] = Path("midwatch.yaml"),
    approve: Annotated[
        bool, typer.Option("--approve", help="Do not ask: approve what is on disk for this run.")
    ] = False,
    learn: Annotated[
        bool,
        typer.Option(
            "--learn", help="Ask about unlisted requests, then print `allow` and `write`."
        ),
    ] = False,
    shell: Annotated[
        bool, typer.Option("--shell", help="Open a shell in its sandbox, in place of its command.")
    ] = False,
    for_time: Annotated[
        str | None,
        typer.Option("--for", metavar="TIME", help="Run now, standing for that date or time."),
    ] = None,
    param: Params = None,
) -> None:
    """Run a task as it is on disk, once, and commit and deliver nothing.

    Its network requests are real. The approved revision and its schedule are untouched. Exits as
    `run` does.
    """
    from midwatch.cli import remote_shell

    params = parse_params(param)
    terminal = remote_shell.describe_terminal(cli) if shell else None
    digest = None if approve else _ask_approval(cli, task, file, learn=learn, shell=shell)
    record = cli.client.tries.start(
        task, file, params, digest=digest, for_time=for_time, learn=learn, shell=terminal
    )
    run = record["id"]
    if approve:
        say(_NOTICE)
    for name in {"SIGHUP", "SIGTERM"}.intersection(dir(signal)):  # Windows has no SIGHUP.
        signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        _follow(cli, run, shell=shell)
        record = cli.client.runs.wait(run)
    except (KeyboardInterrupt, typer.Abort):
        _cancel(cli, run)
        say(f"\nRun {run} is cancelled.")
        raise typer.Exit(130) from None
    except BaseException:
        _cancel(cli, run)
        raise
    _report(cli, record, cli.client.tries.learned(run) if learn else None)
    raise typer.Exit(run_text.exit_code(record))


def _ask_approval(cli: Invocation, task: str, file: Path, *, learn: bool, shell: bool) -> str:
    """Returns the digest that was shown, so that an edit made meanwhile is refused."""
    found = cli.client.tries.review(task, file)
    if not cli.interactive:
        raise Invalid(
            f"There is no terminal to ask at; pass --approve to approve {task}, as it is on disk, "
            "for one run."
        )
    print_rows(try_rows(found), err=True)
    say(f"\n{_NOTICE}")
    if learn:
        say("With --learn, it may write anywhere in its copy of the workspace.")
    if not typer.confirm(f"{'Open a shell for' if shell else 'Try'} {task}?", err=True):
        say(f"{task} was not tried.")
        raise typer.Exit(run_text.FAILURE)
    return found["digest"]


def _follow(cli: Invocation, run: str, *, shell: bool) -> None:
    from midwatch.cli import questions, remote_shell

    if cli.json:
        return
    _follow_build(cli, run)
    if shell:
        remote_shell.attach(cli, run)
    elif cli.interactive:
        questions.asking_at_gates(cli, run, lambda: stream_output(cli, run, at_gates=False))
    else:
        stream_output(cli, run)


def _follow_build(cli: Invocation, run: str) -> None:
    """Show the installers' output while the run waits for its dependencies."""
    from midwatch.client.dependencies import follow_build

    client, terminal = cli.client, Terminal(sys.stderr)
    found = client.tries.dependencies(run)
    if not found["declared"] or found["digest"]:
        return
    say("Installing its dependencies. Later tries use them again.")
    while not found["digest"] and not client.runs.wait(run, 0.2)["finished_at"]:
        found = follow_build(
            lambda: client.tries.dependencies(run), lambda text: terminal.write(text.encode())
        )


def _cancel(cli: Invocation, run: str) -> None:
    """Cancel the try when this command ends, since nobody else waits for it."""
    with suppress(MidwatchError):
        cli.client.runs.cancel(run)


def _report(cli: Invocation, record: Record, learned: "Learned | None") -> None:
    cli.show(record if learned is None else {**record, "learned": learned})
    if cli.json:
        return
    for line in _diff(cli, record):
        print(visible(line, keep="\t"))
    for line in run_text.summary(cli, record):
        say(visible(line))
    if learned and record["started_at"]:
        so_far = "" if record["status"] == Status.SUCCEEDED else " as far as the job got"
        say(f"\nThese would have sufficed{so_far}. Widen a path that differs from run to run.")
        for line in _as_yaml(learned):
            print(visible(line))
        for route in learned["unmetered"]:
            say(visible(f"Left out, as it is not metered and no budget could stop it: {route}"))


def _diff(cli: Invocation, record: Record) -> Iterator[str]:
    files, run, workspace = cli.client.files, record["id"], record["workspace"]
    try:
        changes = list(islice(files.diff(workspace=workspace, run=run), _MAX_FILES + 1))
    except NotFound:  # The job never started, or its sandbox was lost.
        return
    whole = len(changes) <= _MAX_FILES
    for change in changes[:_MAX_FILES]:
        yield from ("", f"{change['change']} {change['path']}")
        patch = files.patch(None, None, change["path"], workspace=workspace, run=run)["text"]
        lines = ["(binary, or too large to compare)"] if patch is None else patch.split("\n")[:-1]
        yield from lines[:_MAX_LINES]
        if len(lines) > _MAX_LINES:
            whole = False
            yield f"({pluralize(len(lines) - _MAX_LINES, 'more line')})"
    if not whole:
        yield f"The whole diff: midwatch files diff --run {run}"
    if changes:
        yield ""


def _as_yaml(learned: "Learned") -> Iterator[str]:
    """Indented like a task's keys."""
    for key, values in (("allow", learned["allow"]), ("write", learned["write"])):
        yield f"    {key}:" + " []" * (not values)
        yield from (f"      - {json.dumps(value, ensure_ascii=False)}" for value in values)
