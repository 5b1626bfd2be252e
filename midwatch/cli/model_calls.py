"""`calls` and `transcript`."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import typer

from midwatch.cli.framework import Invocation, RunId, command, local_time, say, table
from midwatch.model.units import format_money, pluralize

if TYPE_CHECKING:
    from midwatch.model.llm.budgets import ModelCall
    from midwatch.model.llm.transcript import TranscriptEntry

app = typer.Typer()

_BRIEF_LINES = 10
_BRIEF_WIDTH = 300


@command(app, example="midwatch calls 7k2m9qx4c1vd")
def calls(cli: Invocation, run: RunId) -> None:
    """List a run's model calls, with the tokens and the cost of each."""
    found = cli.client.runs.calls(run)
    cli.show(found, _table)
    if not found:
        say("No model call is recorded for this run.")


@command(app, example="midwatch transcript 7k2m9qx4c1vd --full")
def transcript(
    cli: Invocation,
    run: RunId,
    full: Annotated[
        bool, typer.Option("--full", help="Do not shorten system prompts, tool calls and results.")
    ] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Follow until it ends.")] = False,
) -> None:
    """Print what a run and its models said, and which tools were called."""
    entries = cli.client.runs.follow_transcript(run) if follow else cli.client.runs.transcript(run)
    if not cli.stream(iter(entries), lambda found: _conversation(found, full)):
        say("This run has no transcript; a task records one with `transcript: true`.")


def _conversation(entries: Iterator["TranscriptEntry"], full: bool) -> Iterator[str]:
    """Every line of content is indented, so that none can pass for a heading."""
    attempt = 1
    for entry in entries:
        if entry["attempt"] != attempt:
            attempt = entry["attempt"]
            yield from (f"Attempt {attempt}", "")
        role, tool, given = entry["role"], entry["tool"], entry["input"]
        if role == "tool":
            heading, text = f"Result of {tool or 'a tool'}", entry["text"]
        elif tool:
            heading = f"Assistant calls {tool}"
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        else:
            heading, text = role.capitalize(), entry["text"]
        if "cost_usd" in entry:
            heading += (
                f"  ({entry['model']}, {entry['input_tokens']} tokens in, "
                f"{entry['output_tokens']} out, ${entry['cost_usd']})"
            )
        lines = text.replace("\r\n", "\n").strip("\n").split("\n")
        yield heading
        brief = not full and (tool or role in ("system", "tool"))
        yield from (f"    {line}".rstrip() for line in (_brief(lines) if brief else lines))
        yield ""


def _brief(lines: list[str]) -> list[str]:
    kept = [line[:_BRIEF_WIDTH] for line in lines[:_BRIEF_LINES]]
    more = len("\n".join(lines)) - len("\n".join(kept))
    return [*kept, f"[{pluralize(more, 'more character')}; --full shows all]"] if more else kept


def _table(found: list["ModelCall"]) -> Iterator[str]:
    rows: list[tuple[object, ...]] = [
        (
            local_time(call["time"]),
            call["host"],
            call["model"],
            call["input_tokens"],
            call["output_tokens"],
            f"${call['cost_usd']}" + ("" if call["basis"] == "reported" else f" ({call['basis']})"),
        )
        for call in found
    ]
    if len(found) > 1:
        sent = sum(call["input_tokens"] for call in found)
        generated = sum(call["output_tokens"] for call in found)
        cost = sum((Decimal(call["cost_usd"]) for call in found), Decimal())
        rows.append(("Total", "", "", sent, generated, f"${format_money(cost)}"))
    yield from table(("time", "host", "model", "input", "output", "cost"), rows)
