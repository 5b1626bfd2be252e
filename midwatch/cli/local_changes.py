"""Tells the person who runs a task that their file holds something else."""

import os
from contextlib import suppress
from pathlib import Path

from midwatch.cli.framework import Invocation, say
from midwatch.model.errors import MidwatchError
from midwatch.model.runs.run import Record


def warn_if_different(cli: Invocation, record: Record) -> None:
    """Compares with the file that the task was applied from, or else with ./midwatch.yaml."""
    from midwatch.client.origin import local_copy

    name = record["task"]
    with suppress(MidwatchError, OSError):  # The run has started, and this must not get in its way.
        path = local_copy(cli.client.tasks.get(name).get("source")) or Path("midwatch.yaml")
        if not (record["digest"] and path.is_file()):
            return
        from midwatch.client.taskfile import digest_in

        digest = digest_in(path, name, (record["digest"], record["pending_digest"]))
        if digest is None or digest == record["digest"]:
            return
        shown = os.path.relpath(path)
        if digest == record["pending_digest"]:
            remedy = f"`midwatch approve {name}` approves it"
        else:
            remedy = f"`midwatch apply{f' {shown}' * (shown != 'midwatch.yaml')}` applies it"
        say(f"{name} in {shown} differs from the approved revision, which is what runs; {remedy}.")
