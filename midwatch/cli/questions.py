"""Asking the person at the terminal about a run's gates."""

from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress

import typer

from midwatch.cli.framework import Invocation, say
from midwatch.model.errors import Conflict, Unavailable
from midwatch.model.runs.run import WANTS, GateView
from midwatch.model.text.escape import visible
from midwatch.threads import in_thread

POLL_SECONDS = 0.3


def asking_at_gates(cli: Invocation, run: str, follow: Callable[[], None]) -> None:
    """Call `follow` in a thread, and ask about each gate until it returns."""
    following = in_thread(follow)
    while not wait([following], POLL_SECONDS).done:
        for gate in open_gates(cli, run):
            _discard_typed_ahead()
            decide(cli, gate, allow=typer.confirm(question(gate), err=True))
    following.result()


def open_gates(cli: Invocation, run: str) -> list[GateView]:
    with suppress(Unavailable):  # A run outlives a restart of the server.
        return [gate for gate in cli.client.gates.list() if gate["run"] == run]
    return []


def question(gate: GateView) -> str:
    asked = "Allow it"
    if gate["kind"] == "unlisted":
        asked += ", and that method on that host for the rest of this try"
    return visible(f"The job wants to {WANTS[gate['kind']]}: {gate['detail']}") + f"\n{asked}?"


def decide(cli: Invocation, gate: GateView, *, allow: bool) -> None:
    try:
        (cli.client.gates.allow if allow else cli.client.gates.deny)(gate["id"])
    except Conflict as error:  # Someone else was quicker, or the run has ended.
        say(str(error))


def _discard_typed_ahead() -> None:
    """An answer that was typed before its question must not count."""
    with suppress(ImportError):  # Windows.
        import termios

        termios.tcflush(0, termios.TCIFLUSH)
