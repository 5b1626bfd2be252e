"""The workspace's side of a push or a pull."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass

from midwatch.client.connection import Connection
from midwatch.model.errors import Unavailable
from midwatch.model.files import paths, transfer
from midwatch.model.files.entry import Entry
from midwatch.model.files.types import Pushed, WorkspaceInfo

_PATHS_AT_ONCE, _PATH_BYTES_AT_ONCE = 20_000, 2_000_000


@dataclass(frozen=True)
class Remote:
    connection: Connection
    workspace: str

    def info(self) -> WorkspaceInfo:
        found: WorkspaceInfo = self.connection.call("GET", self._path())
        return found

    def manifest(self, **which: int | str | None) -> tuple[int | None, dict[bytes, Entry]]:
        """The version's number, and its entries with each folder before its contents."""
        with self.connection.stream("GET", self._path("manifest"), params=which) as response:
            body = transfer.Decoder(response.iter_bytes())
            return body.version, {item.after.path: item.after for item, _ in body if item.after}

    def committed_by(self, run: str) -> dict[bytes, Entry]:
        """What a run was given, with those of its changes that reached the workspace."""
        with self.connection.stream("GET", self._path("manifest"), params={"run": run}) as response:
            body = transfer.Decoder(response.iter_bytes())
            return {item.before.path: item.before for item, _ in body if item.before}

    def time_of(self, version: int) -> str | None:
        """When a version was made, unless it is not there."""
        newest = {"after": version + 1, "limit": 1}
        page = self.connection.call("GET", self._path("versions"), params=newest)
        return next((v["time"] for v in page["items"] if v["version"] == version), None)

    def download(
        self, wanted: list[bytes], **which: int | str | None
    ) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        for batch in _batches(wanted):
            request = {"params": which, "json": {"paths": batch}}
            with self.connection.stream("POST", self._path("download"), **request) as response:
                for item, content in transfer.Decoder(response.iter_bytes()):
                    if item.after:
                        yield item.after, content

    def content(self, file: Entry, **which: int | str | None) -> Generator[bytes, None, None]:
        """One file, in a request of its own. With no frames to copy it into, it costs less."""
        params, given = {"path": paths.to_text(file.path), **which}, 0
        with (
            suppress(Unavailable),
            self.connection.stream("GET", self._path("content"), params=params) as response,
        ):
            for block in response.iter_bytes():
                given += len(block)
                yield block
        if given < file.size:
            # Such a body cannot say why it broke off. A transfer brings the rest, or the reason.
            for _, blocks in self.download([file.path], **which):
                for block in blocks:
                    yield block[given:]
                    given = max(0, given - len(block))

    def push(self, items: transfer.Items) -> Pushed:
        pushed: Pushed = self.connection.call(
            "POST",
            self._path("push"),
            content=transfer.encode(items),
            headers={"Content-Type": transfer.MEDIA_TYPE},
        )
        return pushed

    def _path(self, *steps: str) -> str:
        return self.connection.path("workspaces", self.workspace, *steps)


def _batches(wanted: list[bytes]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for path in wanted:
        batch.append(paths.to_text(path))
        if (size := size + len(path)) > _PATH_BYTES_AT_ONCE or len(batch) == _PATHS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
