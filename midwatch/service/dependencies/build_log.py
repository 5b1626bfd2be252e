"""The end of a build's output, which is kept in its row, encrypted."""

import codecs

from midwatch.model.dependencies.activity_io import BuildAttempt
from midwatch.records import environments
from midwatch.records.environments import Build
from midwatch.service.context import Context
from midwatch.service.dependencies import builds

_KEPT_CHARACTERS = 64_000


class BuildLog:
    def __init__(self, ctx: Context, attempt: BuildAttempt) -> None:
        self.tail = ""
        self._ctx, self._attempt = ctx, attempt
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with ctx.db.read() as tx:  # A reader's position stays valid over several attempts.
            self._size = environments.details(tx, builds.fence(tx, attempt)).log_size
        self._stored = self._size

    def write(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        self.tail = (self.tail + text)[-_KEPT_CHARACTERS:]
        self._size += len(text)

    def say(self, line: str) -> None:
        self.write(f"{line}\n".encode())
        self.flush()

    def flush(self) -> None:
        if self._stored == self._size:
            return
        attempt = self._attempt
        key = self._ctx.keyring.of(attempt.tenant_id)
        sealed = key.seal(_context(attempt.build_id), self.tail.encode())
        with self._ctx.db.write(attempt.tenant_id) as tx:
            environments.update(tx, builds.fence(tx, attempt).id, log=sealed, log_size=self._size)
        self._stored = self._size


def unseal(ctx: Context, build: Build, sealed: bytes | None) -> str:
    key = ctx.keyring.of(build.tenant_id)
    return key.open(_context(build.id), sealed).decode() if sealed else ""


def _context(build_id: str) -> str:
    return f"build log/{build_id}"
