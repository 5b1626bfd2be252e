"""Run a job in a sandbox as a worker does."""

import hashlib
from dataclasses import dataclass, field

from midwatch.model.files.entry import Entry, Kind
from midwatch.model.units import MiB
from midwatch.sandbox.types import Ask, Exited, Job, Output, SandboxSpec

SPEC = SandboxSpec("default", 512 * MiB, 1)
MTIME = 1_600_000_000_123_456_789


@dataclass
class Result:
    code: int | None = None
    stdout: bytes = b""
    stderr: bytes = b""
    offset: int = 0
    asks: list = field(default_factory=list)

    @property
    def lines(self):
        return self.stdout.decode().splitlines()


def start(sandbox, script, **more):
    sandbox.start(Job(["bash", "-eo", "pipefail", "-c", script], **more))


def follow(sandbox, offset=0, until=None, allow=lambda ask: False):
    """To the end of the job, or until its stdout holds `until`."""
    result = Result(offset=offset)
    for event in sandbox.events(offset):
        match event:
            case Output(1, data):
                result.stdout += data
            case Output(2, data):
                result.stderr += data
            case Ask():
                result.asks.append(event)
                sandbox.answer(event.id, allow(event), "not tonight")
            case Exited(code):
                result.code = code
        if isinstance(event, Output):
            result.offset = event.end_offset
            if until and until in result.stdout:
                break
    return result


def run(sandbox, script, allow=lambda ask: False, **more):
    start(sandbox, script, **more)
    return follow(sandbox, allow=allow)


def sha256(content):
    return hashlib.sha256(content).digest()


def file(path, content=b"", mode=0o644):
    return Entry(path, Kind.FILE, mode, MTIME, len(content), sha256(content)), [content]


def folder(path, mode=0o755):
    return Entry(path, Kind.FOLDER, mode, MTIME), []


def link(path, target):
    return Entry(path, Kind.LINK, 0o777, MTIME, target=target), []


def contents(sandbox):
    """The workspace's files, by path."""
    paths = [e.path for e in sandbox.list_files() if getattr(e, "kind", None) is Kind.FILE]
    return {entry.path: b"".join(chunks) for entry, chunks in sandbox.read_files(paths)}
