"""A try: one run of a revision that is approved for that run alone, and that commits nothing."""

import shlex
from typing import Any

from typing_extensions import TypedDict

from midwatch.model.task import Expect, TaskSpec

SHELL = ["bash", "-i"]


class Shell(TypedDict):
    """The terminal that the job gets."""

    term: str
    rows: int
    columns: int


class TryOptions(TypedDict):
    learn: bool  # An unlisted request waits at a gate, and the whole workspace is writable.
    shell: Shell | None


class Learned(TypedDict):
    """The narrowest permissions with which a try would have done what it did."""

    allow: list[str]
    write: list[str]
    unmetered: list[str]  # Left out of `allow`, as no budget could stop what they open.


def as_tried(spec: TaskSpec, options: TryOptions) -> TaskSpec:
    """The task's keys, with the overrides that a try applies."""
    # With no commit, there is nothing for a person to allow after the job.
    after_the_job = {"commit": "allow"}
    if spec.gates.bulk_delete == "ask":
        after_the_job["bulk_delete"] = "allow"
    changes: dict[str, Any] = {
        "sync": "end",
        "retries": 0,
        "gates": spec.gates.model_copy(update=after_the_job),
    }
    if options["learn"]:
        changes["write"] = None
    if options["shell"]:
        changes |= {"at_most_once": True, "expect": Expect(), "deliver": None}
    return spec.model_copy(update=changes)


def shell_variables(shell: Shell, argv: list[str]) -> dict[str, str]:
    """`argv` is the command that the shell takes the place of."""
    return {"TERM": shell["term"], "MIDWATCH_COMMAND": shlex.join(argv)}
