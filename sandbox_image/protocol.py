"""The messages between the host and the guest agent.

The guest always keeps one spare connection open, on which it has sent `Hello`. The host sends
one request on it, and the connection ends with the reply, so nothing is multiplexed. A request is
answered with `Done` or `Failed`, after the stream that its docstring names, if any.

A file travels as an `Item`, then exactly `Item.size` bytes of `Data`, then `End`.

These are named tuples since importing `dataclasses` would slow the start of every sandbox.
"""

from typing import NamedTuple

VERSION = 1

CHUNK = 256 * 1024  # The maximum size of one `Data` or `Output`.
WINDOW = 8 * 1024 * 1024  # With this much output not acknowledged, the job's writes block.
MAX_PATH_BYTES = 4000
MAX_ASKS = 1000  # Each leaves entries in the audit log. They are numbered from 1.


class Hello(NamedTuple):
    version: int
    kernel: str


class Done(NamedTuple):
    result: bool = True


class Failed(NamedTuple):
    cause: str


class Busy(NamedTuple):
    """A keepalive from the guest. As a request it is a ping, answered with `Done`."""


class Item(NamedTuple):
    path: bytes
    kind: str  # "file", "folder" or "link"
    mode: int
    mtime_ns: int
    size: int = 0
    sha256: bytes = b""
    target: bytes = b""


class Skipped(NamedTuple):
    path: bytes
    reason: str


class Data(NamedTuple):
    data: bytes


class End(NamedTuple):
    unchanged: bool = True  # False if the file changed while it was read.


class PutFiles(NamedTuple):
    """The host then sends items and files, and ends with `Done`."""

    area: str  # "workspace", "skill" or "notes"


class Protect(NamedTuple):
    read_only: list[bytes]
    writable: list[bytes]
    confined: bool  # Whether all that is outside `writable` is read-only too.


class ListFiles(NamedTuple):
    """The guest sends an `Item` or `Skipped` per path, each folder before what it holds."""

    max_bytes: int  # Files beyond this total go without a hash.


class ReadFiles(NamedTuple):
    """The guest sends those that are files, in the same order."""

    paths: list[bytes]


class Watch(NamedTuple):
    """The guest sends `Finished` for as long as the host listens."""


class Finished(NamedTuple):
    paths: list[bytes]


class Replace(NamedTuple):
    """The host then sends one item or file, or `Done` to remove the path.

    The guest makes the change only if the path still holds a file with that hash.
    """

    path: bytes
    sha256: bytes  # Empty if nothing should be there.


class SetToken(NamedTuple):
    token: str


class Start(NamedTuple):
    argv: list[str]
    environment: list[str]  # NAME=value
    ca_pem: str
    ports: list[int]
    gates: list[str]  # Which of "install" and "pipe_to_shell" to ask about.
    commands: list[str]  # The patterns of commands to ask about.


class Follow(NamedTuple):
    """The guest sends `Output` from this offset, `Ask` and `Usage`, and last of all `Exited`."""

    offset: int


class Output(NamedTuple):
    stream: int
    data: bytes


class Ask(NamedTuple):
    id: int
    kind: str  # "install", "pipe_to_shell" or "command"
    detail: str
    patterns: list[str]  # For a command: those that it matches.


class Usage(NamedTuple):
    disk: int


class Exited(NamedTuple):
    code: int


class Acknowledge(NamedTuple):
    offset: int


class Answer(NamedTuple):
    id: int
    allowed: bool
    message: str


class Stop(NamedTuple):
    grace_ms: int


class Input(NamedTuple):
    """Keys for the job's terminal, and its size. The first, before `Start`, makes that terminal."""

    number: int  # One that is not higher than the last is ignored.
    data: bytes
    rows: int
    columns: int


# A message's number on the wire is its position here, so `Hello` stays first in every version.
Message = (
    Hello
    | Done
    | Failed
    | Busy
    | Item
    | Skipped
    | Data
    | End
    | PutFiles
    | Protect
    | ListFiles
    | ReadFiles
    | Watch
    | Finished
    | Replace
    | SetToken
    | Start
    | Follow
    | Output
    | Ask
    | Usage
    | Exited
    | Acknowledge
    | Answer
    | Stop
    | Input
)
