"""`run`, and the commands that read runs."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from midwatch.cli import pipeline_text, run_text
from midwatch.cli.framework import (
    Invocation,
    RunId,
    command,
    local_time,
    long_table,
    parse_local_time,
    say,
)
from midwatch.cli.live_output import Terminal, reporting_waits
from midwatch.cli.local_changes import warn_if_different
from midwatch.cli.review import prompt_approval
from midwatch.model.runs.run import Record, Status
from midwatch.model.text.escape import visible

app = typer.Typer()

Params = Annotated[
    list[str] | None, typer.Option("--param", metavar="K=V", help="Override one of its params.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Print the run's id and return.")]

_RECENT = 50


class _RunCommand(TyperCommand):
    """Records where `--` was, since the parser drops it. It marks a one-off command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["args after --"] = len(args) - args.index("--") - 1 if "--" in args else None
        return super().parse_args(ctx, args)


@command(
    app,
    cls=_RunCommand,
    failure=run_text.FAILURE,
    example="midwatch run nightly-report --param REGION=us\n"
    "midwatch run --approve --allow example.com -- curl -s https://example.com",
)
def run(
    cli: Invocation,
    args: Annotated[
        list[str], typer.Argument(metavar="TASK | -- CMD...", help="A task, or a one-off command.")
    ],
    param: Params = None,
    detach: Detach = False,
    for_time: Annotated[
        str | None,
        typer.Option("--for", metavar="TIME", help="Run now, standing for that date or time."),
    ] = None,
    pipeline: Annotated[
        bool, typer.Option("--pipeline", help="Start with every root that the task depends on.")
    ] = False,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Start later: 03:00, 2027-01-31T03:00Z or 90m."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option("--id", metavar="KEY", help="The same key never starts a second run."),
    ] = None,
    approve: Annotated[
        bool, typer.Option("--approve", help="One-off: approve exactly this.")
    ] = False,
    workspace: Annotated[
        str | None, typer.Option("--workspace", "-w", metavar="WS", help="One-off: its workspace.")
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="One-off: a host that it may reach.")
    ] = None,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One-off: a secret that it may use.")
    ] = None,
    write: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="One-off: where it may write.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="One-off: its time limit.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="One-off: its memory limit.")
    ] = None,
) -> None:
    """Run a task or a one-off command, and stream its output.

    Exits with the job's code: 124 on a timeout, 125 if Midwatch refused or failed.
    """
    given = {
        "workspace": workspace,
        "allow": allow,
        "secrets": secret,
        "write": write,
        "timeout": timeout,
        "memory": memory,
    }
    spec = {name: value for name, value in given.items() if value is not None}
    params, when = parse_params(param), parse_local_time(at, ahead=True)
    if cli.context.meta["args after --"] == len(args):
        task = _one_off(cli, {**spec, "command": args}, approve)
    elif len(args) > 1 or spec or approve:
        raise typer.BadParameter(
            "give one task, whose permissions are in its file, or `--` and then a command."
        )
    else:
        task = args[0]
    record = cli.client.runs.start(
        task, params, id=key, at=when, for_time=for_time, pipeline=pipeline
    )
    if task == args[0]:
        warn_if_different(cli, record)
    if pipeline and not detach:
        record = pipeline_text.wait_for_turn(cli, record, task)
    follow(cli, record, detach=detach)


@command(app, example="midwatch runs --status failed --since 24h")
def runs(
    cli: Invocation,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task's.")] = None,
    status: Annotated[Status | None, typer.Option(help="Only those in this state.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Such as 12h, or a date.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"At most this many. On a terminal: {_RECENT}.")
    ] = None,
) -> None:
    """List runs, newest first."""
    on_terminal = sys.stdout.isatty() and not cli.json
    recent = _RECENT if on_terminal and limit is None and since is None else None
    records = cli.client.runs.iterate(
        task=task,
        status=status and status.value,
        since=parse_local_time(since, ahead=False),
        limit=limit or recent,
    )
    found = cli.stream(records, _table)
    if not found:
        filtered = task or status or since
        say("No run matches." if filtered else "No runs yet; `midwatch run TASK` starts one.")
    elif found == recent:
        say(f"These are the newest {recent}; --limit or --since shows more.")


@command(app, example="midwatch show 7k2m9qx4c1vd")
def show(cli: Invocation, run: RunId) -> None:
    """Show a run's record, and its pipeline."""
    record = cli.client.runs.get(run)
    cli.show(record, lambda _: [*run_text.details(cli, record), *pipeline_text.tree(cli, record)])


@command(app, failure=run_text.FAILURE, example='midwatch wait "$(midwatch run backup --detach)"')
def wait(cli: Invocation, run: RunId) -> None:
    """Wait for a run to end, and exit as `run` would."""
    record = cli.client.runs.wait(run)
    cli.show(record, lambda record: run_text.summary(cli, record))
    raise typer.Exit(run_text.exit_code(record))


@command(app, example="midwatch logs 7k2m9qx4c1vd -f")
def logs(
    cli: Invocation,
    run: RunId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Follow until it ends.")] = False,
) -> None:
    """Print a run's output, byte for byte, both streams on stdout."""
    outputs = cli.client.runs.output(run, follow=follow)
    if cli.json:
        text = b"".join(output.data for output in outputs).decode(errors="replace")
        return cli.show({"run": run, "log": text})
    terminal = Terminal(sys.stdout)
    for output in outputs:
        terminal.write(output.data)
    return None


def _one_off(cli: Invocation, spec: dict[str, Any], approve: bool) -> str:
    name = cli.client.tasks.one_off(spec, approve=approve)["name"]
    if cli.interactive and not approve:
        prompt_approval(cli, name)  # If the answer is no, the run is recorded as refused.
    return name


def follow(cli: Invocation, record: Record, *, detach: bool = False) -> None:
    run = record["id"]
    if detach:
        return cli.show(record, lambda _: [run])
    try:
        if not cli.json:
            stream_output(cli, run)
        record = cli.client.runs.wait(run)
    except KeyboardInterrupt:
        say(
            f"\nRun {run} goes on. Follow it with `midwatch logs -f {run}`, "
            f"or end it with `midwatch cancel {run}`."
        )
        raise typer.Exit(130) from None
    cli.show(record)
    if not cli.json:
        for line in run_text.summary(cli, record):
            say(visible(line))
    raise typer.Exit(run_text.exit_code(record))


def stream_output(cli: Invocation, run: str, *, at_gates: bool = True) -> None:
    terminals = {"stdout": Terminal(sys.stdout), "stderr": Terminal(sys.stderr)}
    attempt = 1
    with reporting_waits(cli, run, at_gates=at_gates):
        for output in cli.client.runs.output(run, follow=True):
            if output.attempt != attempt:
                attempt = output.attempt
                say(f"Attempt {attempt}:")
            terminals[output.stream].write(output.data)


def _table(found: Iterator[Record]) -> Iterator[str]:
    return long_table(
        ("run", "task", "status", "trigger", "queued", "seconds", "version"),
        (
            (
                record["id"],
                record["task"]
                + (" (a change waits)" if record["digest"] and record["pending_digest"] else ""),
                run_text.state(record),
                record["trigger"],
                local_time(record["queued_at"]),
                record["usage"]["sandbox_seconds"] if record["finished_at"] else None,
                record["version"],
            )
            for record in found
        ),
    )


def parse_params(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise typer.BadParameter(
                f"{pair!r} has no value; write it like REGION=eu.", param_hint="--param"
            )
    return dict(pair.split("=", 1) for pair in pairs or ())
