"""The types that the rest of Midwatch passes to a sandbox and receives from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from midwatch.model.task import Gates


@dataclass(frozen=True)
class SandboxSpec:
    """The properties that cannot change after a sandbox starts."""

    image: str
    memory: int
    cpus: float | None  # None means all of the host's CPUs.
    layer: str | None = None  # The id of that image with an environment added, to use instead.


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    ca_pem: str = ""
    ports: Sequence[int] = ()
    gates: Gates = field(default_factory=Gates)


@dataclass(frozen=True, slots=True)
class Output:
    stream: Literal[1, 2]
    data: bytes
    end_offset: int  # Counted over both streams together.


@dataclass(frozen=True)
class Ask:
    """A process of the job waits at a gate."""

    id: int
    kind: Literal["install", "pipe_to_shell", "command"]
    detail: str
    patterns: tuple[str, ...] = ()  # For a command: the keys of `gates.commands` that it matches.


@dataclass(frozen=True)
class Exited:
    """Every process of the job has ended, and all its output came before this."""

    code: int


@dataclass(frozen=True)
class Tick:
    """A periodic event, so that the consumer of events also runs while the job prints nothing."""


Event = Output | Ask | Exited | Tick


@dataclass(frozen=True, slots=True)
class Unsupported:
    """Something in the workspace that cannot be stored, such as a FIFO."""

    path: bytes
    reason: str


class FileChanged(Exception):
    """The job wrote to a file while it was read. The files after it can still be read."""
