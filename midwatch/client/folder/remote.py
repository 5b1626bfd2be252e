"""The workspace's side of a push or a pull."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass

from midwatch.client.connection import Connection
from midwatch.model.errors import Unavailable
from midwatch.model.files import paths, transfer
from midwatch.model.files.entry import Entry
from midwatch.model.files.types import Pushed, WorkspaceInfo

_MAX_BATCH_PATHS, _MAX_BATCH_BYTES = 20_000, 2_000_000


@dataclass(frozen=True)
class Remote:
    connection: Connection
    workspace: str

    def info(self) -> WorkspaceInfo:
        found: WorkspaceInfo = self.connection.call("GET", self._path())
        return found

    def manifest(self, **selector: int | str | None) -> tuple[int | None, dict[bytes, Entry]]:
        """The version's number, and its entries with each folder before its contents."""
        with self.connection.stream("GET", self._path("manifest"), params=selector) as response:
            body = transfer.Decoder(response.iter_bytes())
            return body.version, {item.after.path: item.after for item, _ in body if item.after}

    def committed_by(self, run: str) -> dict[bytes, Entry]:
        """The files that a run started with, plus the changes that it committed."""
        with self.connection.stream("GET", self._path("manifest"), params={"run": run}) as response:
            body = transfer.Decoder(response.iter_bytes())
            return {item.before.path: item.before for item, _ in body if item.before}

    def time_of(self, version: int) -> str | None:
        """When a version was made, or None if it does not exist."""
        newest = {"after": version + 1, "limit": 1}
        page = self.connection.call("GET", self._path("versions"), params=newest)
        return next((v["time"] for v in page["items"] if v["version"] == version), None)

    def download(
        self, wanted: list[bytes], **selector: int | str | None
    ) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        for batch in _batches(wanted):
            request = {"params": selector, "json": {"paths": batch}}
            with self.connection.stream("POST", self._path("download"), **request) as response:
                for item, content in transfer.Decoder(response.iter_bytes()):
                    if item.after:
                        yield item.after, content

    def content(self, file: Entry, **selector: int | str | None) -> Generator[bytes, None, None]:
        """One file, in a request of its own. That is cheaper than the framed transfer format."""
        params, received = {"path": paths.to_text(file.path), **selector}, 0
        with (
            suppress(Unavailable),
            self.connection.stream("GET", self._path("content"), params=params) as response,
        ):
            for block in response.iter_bytes():
                received += len(block)
                yield block
        if received < file.size:
            # A raw body cannot carry an error. The transfer format gives the rest, or the error.
            for _, blocks in self.download([file.path], **selector):
                for block in blocks:
                    yield block[received:]
                    received = max(0, received - len(block))

    def push(self, items: transfer.Items) -> Pushed:
        pushed: Pushed = self.connection.call(
            "POST",
            self._path("push"),
            content=transfer.encode(items),
            headers={"Content-Type": transfer.MEDIA_TYPE},
        )
        return pushed

    def _path(self, *segments: str) -> str:
        return self.connection.path("workspaces", self.workspace, *segments)


def _batches(wanted: list[bytes]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for path in wanted:
        batch.append(paths.to_text(path))
        if (size := size + len(path)) > _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_PATHS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
