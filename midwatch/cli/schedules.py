"""Commands: schedules, and the overnight report."""

import getpass
import sys
from dataclasses import asdict
from datetime import datetime
from itertools import islice, takewhile
from pathlib import Path
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, TaskName, command, group, say, table
from midwatch.model.errors import Invalid
from midwatch.model.text.escape import decode_file
from midwatch.model.units import parse_time

app = typer.Typer()
schedule = group(
    app,
    "schedule",
    "Try out, pause and import schedules.",
    example='midwatch schedule next "0 3 * * *" --timezone Europe/Berlin',
)

_YEARS = range(1970, 9000)


@command(schedule, "next", example='midwatch schedule next "0 3 * * *" --timezone Europe/Berlin')
def next_times(
    cli: Invocation,
    expression: Annotated[str, typer.Argument(metavar="EXPR", help="Five cron fields, quoted.")],
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Default: this machine's.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="In ZONE, unless it ends in Z or an offset."),
    ] = None,
    count: Annotated[int, typer.Option(metavar="N", min=1, max=1_000_000)] = 5,
) -> None:
    """Show the times at which a schedule would fire. This needs no server."""
    from midwatch.model.schedules.cron import Schedule

    cron = Schedule.read(expression, timezone or _machine_zone())
    now = datetime.now(cron.zone)
    after = parse_time(start, now, ahead=True) if start else now
    if after.year not in _YEARS:
        raise Invalid(f"{start!r} is too far from now; give a year from 1970 to 8999.")
    times = list(islice(takewhile(lambda t: t.year in _YEARS, cron.times_after(after)), count))
    utc = [f"{time:%Y-%m-%dT%H:%M:%SZ}" for time in times]
    if not cli.json:
        say(f"{cron.in_words} ({cron.timezone})")
    cli.show(utc, lambda _: table((), zip(utc, map(cron.local, times), strict=True)))


@command(schedule, example="midwatch schedule pause nightly-report")
def pause(cli: Invocation, task: TaskName) -> None:
    """Stop a task's schedule. Runs that it skips are not caught up later."""
    upcoming = cli.client.schedules.pause(task)
    say(f"Paused {task}. `midwatch schedule resume {task}` starts its schedule again.")
    cli.show({"task": task, **upcoming})


@command(schedule, example="midwatch schedule resume nightly-report")
def resume(cli: Invocation, task: TaskName) -> None:
    """Resume a paused schedule."""
    upcoming = cli.client.schedules.resume(task)
    say(f"Resumed {task}. Its next run is {upcoming['next_run_local']}.")
    cli.show({"task": task, **upcoming})


@command(schedule, "import", example="crontab -l | midwatch schedule import - > midwatch.yaml")
def import_(
    cli: Invocation,
    file: Annotated[str, typer.Argument(metavar="CRONTAB", help="A file, or - for stdin.")],
    timezone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="Of the machine where cron ran. Default: this one's."),
    ] = None,
    system: Annotated[
        bool | None,
        typer.Option("--system/--user", help="Whether each job names a user. Default: detect it."),
    ] = None,
) -> None:
    """Print a task file for a crontab, and name each line that cannot be imported."""
    from midwatch.model.crontab.importer import import_crontab
    from midwatch.model.crontab.parse import has_user_field
    from midwatch.model.schedules.cron import read_timezone

    name = "stdin" if file == "-" else file
    text = decode_file(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), name)
    imported = import_crontab(
        text,
        user_field=has_user_field(text, str(Path(file).absolute())) if system is None else system,
        timezone=read_timezone(timezone or _machine_zone()),
        user=getpass.getuser(),
    )
    for note in imported.notes:
        say(f"{name}, line {note.line}: {note.reason}")
    for remark in imported.left_out:
        say(f"{name}, line {remark.line}, LEFT OUT: {remark.text}\n  {remark.reason}")
    if not imported.tasks:
        raise Invalid(f"{name} has no job that can be imported; give the output of `crontab -l`.")
    cli.show(asdict(imported))
    if not cli.json:
        # A task file is UTF-8, whatever the terminal's encoding.
        sys.stdout.buffer.write(imported.task_file.encode())


@command(app, example="midwatch overnight\nmidwatch overnight --since 3d")
def overnight(
    cli: Invocation,
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Or a time. Default: 18:00 yesterday.")
    ] = None,
) -> None:
    """Show what ran, failed, changed, was blocked and cost since yesterday evening."""
    from tzlocal import get_localzone

    from midwatch.cli.overnight import report
    from midwatch.model.reports.overnight import yesterday_evening

    now = datetime.now(get_localzone())
    start = parse_time(since, now, ahead=False) if since else yesterday_evening(now)
    cli.show(cli.client.schedules.overnight(start), report)


def _machine_zone() -> str:
    import warnings

    from tzlocal import get_localzone_name

    try:
        with warnings.catch_warnings(action="ignore"):
            return get_localzone_name() or "UTC"
    except (LookupError, ValueError):
        raise Invalid("This machine's time zone has no name; give one with --timezone.") from None
