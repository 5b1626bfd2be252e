"""`audit` and `audit verify`."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, command, listing, local_time, parse_local_time
from midwatch.model.audit.entry import Entry, Verification
from midwatch.model.reports.audit_text import describe_entry
from midwatch.model.units import pluralize

app = typer.Typer()


@listing(
    app,
    "audit",
    example="midwatch audit --run 7k2m9qx4c1vd\nmidwatch audit --jsonl --after 1200 >> audit.jsonl",
)
def audit(
    cli: Invocation,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="Only this run's entries.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--kind", metavar="KIND", help="Such as gate, or task.approved.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Such as 12h, or a date.")
    ] = None,
    after: Annotated[
        int | None, typer.Option(metavar="SEQ", min=0, help="Only the entries after this one.")
    ] = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Export as JSON Lines.")] = False,
) -> None:
    """Show who or what did each thing, and why it was allowed, oldest first."""
    if jsonl and cli.json:
        raise typer.BadParameter("give either --json or --jsonl.")
    moment = parse_local_time(since, ahead=False)
    entries = cli.client.audit.entries(run=run, kind=kind, since=moment, after=after)
    if jsonl:
        cli.stream(entries, lambda entries: map(json.dumps, entries))
    else:
        cli.stream(entries, _run_lines if run else _log_lines)


@command(audit, example="midwatch audit verify\nmidwatch audit verify --head 1200:9f2c...")
def verify(
    cli: Invocation,
    head: Annotated[
        str | None,
        typer.Option("--head", metavar="HEAD", help="An earlier check's head, to verify as well."),
    ] = None,
) -> None:
    """Find entries that were altered, moved, removed or cut off the end. Exits 1 if any were."""
    result = cli.client.audit.verify(head)
    cli.show(result, _verification_lines)
    raise typer.Exit(0 if result["ok"] else 1)


def _log_lines(entries: Iterable[Entry]) -> Iterator[str]:
    for entry in entries:
        about = f"run {entry['run']}: " if entry["run"] else ""
        time = local_time(entry["time"])
        yield f"{entry['seq']:>6}  {time}  {entry['actor']:<16}  {about}{describe_entry(entry)}"


def _run_lines(entries: Iterable[Entry]) -> Iterator[str]:
    today = None
    for entry in entries:
        day, clock = str(local_time(entry["time"])).split()
        if day != today:
            yield (today := day)
        yield f"  {clock}  {entry['actor']:<16}  {describe_entry(entry)}"


def _verification_lines(result: Verification) -> Iterator[str]:
    yield from (problem["message"] for problem in result["problems"])
    yield from result["warnings"]
    if result["ok"]:
        anchored = result["anchored"]
        anchor_note = (
            f"anchors it up to entry {anchored}" if anchored else "holds no anchor of it yet"
        )
        entries = pluralize(result["entries"], "entry", "entries")
        yield f"The audit log is intact: {entries}. The bucket {anchor_note}."
        if result["trimmed"]:
            yield f"Retention has removed the entries up to {result['trimmed']}."
        yield f"Store its head elsewhere, to pass as --head later: {result['head']}"
