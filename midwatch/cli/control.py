"""Commands that control a live run, and decide its gates."""

from collections.abc import Iterator
from typing import Annotated

import typer

from midwatch.cli.framework import Invocation, RunId, command, listing, local_time, say, table
from midwatch.cli.run_text import state
from midwatch.model.runs.run import OPEN, GateView, Record, Restriction

app = typer.Typer()

GateId = Annotated[str, typer.Argument(metavar="ID", help="The gate's id.")]

_CANCEL_SECONDS = 30


@command(app, example="midwatch cancel 7k2m9qx4c1vd")
def cancel(cli: Invocation, run: RunId) -> None:
    """End a run. Its job gets SIGTERM, and SIGKILL five seconds later."""
    cli.client.runs.cancel(run)
    record = cli.client.runs.wait(run, _CANCEL_SECONDS)
    cli.show(record, _state)
    if record["status"] in OPEN:
        say("Its host has not answered yet; the run ends when it does, or is declared dead.")


@command(app, example="midwatch pause 7k2m9qx4c1vd")
def pause(cli: Invocation, run: RunId) -> None:
    """Freeze a run's sandbox. It keeps its slot, and ends after its gate_timeout."""
    cli.show(cli.client.runs.pause(run), _state)


@command(app, example="midwatch resume 7k2m9qx4c1vd")
def resume(cli: Invocation, run: RunId) -> None:
    """Resume a paused run."""
    cli.show(cli.client.runs.resume(run), _state)


@command(app, example="midwatch restrict 7k2m9qx4c1vd --deny api.github.com --budget 0.50")
def restrict(
    cli: Invocation,
    run: RunId,
    deny: Annotated[list[str] | None, typer.Option(metavar="HOST", help="Block this host.")] = None,
    revoke: Annotated[
        list[str] | None, typer.Option(metavar="SECRET", help="Withdraw this secret.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="USD", help="Lower its model budget.")
    ] = None,
) -> None:
    """Reduce a live run's permissions. This cannot be undone."""
    cli.show(
        cli.client.runs.restrict(run, deny=deny or (), revoke=revoke or (), budget=budget),
        _restriction_lines,
    )


@listing(app, "gates", example="midwatch gates")
def gates(cli: Invocation) -> None:
    """List the gates that wait for a decision."""
    waiting = cli.client.gates.list()
    rows = (
        (g["id"], g["run"], g["task"], g["kind"], local_time(g["expires_at"]), g["detail"])
        for g in waiting
    )
    cli.show(waiting, lambda _: table(("gate", "run", "task", "kind", "deadline", "detail"), rows))
    if not waiting:
        say("Nothing waits for a decision.")


@command(gates, example="midwatch gates allow 4fz8w0hn3bte")
def allow(cli: Invocation, gate: GateId) -> None:
    """Allow the action that the run is waiting on."""
    cli.show(cli.client.gates.allow(gate), _decision_lines)


@command(gates, example="midwatch gates deny 4fz8w0hn3bte")
def deny(cli: Invocation, gate: GateId) -> None:
    """Deny the action that the run is waiting on."""
    cli.show(cli.client.gates.deny(gate), _decision_lines)


def _state(record: Record) -> list[str]:
    return [f"Run {record['id']}: {state(record)}."]


def _restriction_lines(restriction: Restriction) -> Iterator[str]:
    yield from (f"Denied: {rule}" for rule in restriction.get("deny", []))
    yield from (f"Revoked: {name}" for name in restriction.get("revoke", []))
    if budget := restriction.get("budget"):
        yield f"Budget: ${budget}"


def _decision_lines(gate: GateView) -> list[str]:
    return [f"{'Allowed' if gate['decision'] == 'allow' else 'Denied'}: {gate['detail']}"]
