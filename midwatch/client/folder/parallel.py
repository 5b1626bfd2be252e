"""Downloads small and large files in parallel: small ones load the client, large the server."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import closing

from midwatch.client.folder.remote import Remote
from midwatch.model.files.entry import Entry
from midwatch.model.files.types import Progress
from midwatch.model.units import MiB
from midwatch.threads import in_thread

LARGE = 16 * MiB

_REPORT_SECONDS = 0.1
_STOP_TIMEOUT = 1.0


class ParallelDownload:
    """`progress` is called only on the caller's thread; `write` is called on two threads at once.

    When `run` raises, one call of `write` may still be waiting for a stalled server.
    """

    def __init__(self, remote: Remote, files: list[Entry], progress: Progress) -> None:
        self._remote, self._files, self._progress = remote, files, progress
        self._total = sum(file.size for file in files)
        self._small_bytes = self._large_bytes = 0
        self._stop = threading.Event()

    def run(
        self, write: Callable[[bytes, Iterator[bytes]], None], **selector: int | str | None
    ) -> None:
        small = [file.path for file in self._files if file.size < LARGE]
        large = [file for file in self._files if file.size >= LARGE]

        def fetch_small() -> None:
            for entry, content in self._remote.download(small, **selector):
                write(entry.path, self._count_small(content))

        def fetch_large() -> None:
            threading.current_thread().name = "large-files"
            for file in large:
                with closing(self._remote.content(file, **selector)) as content:
                    write(file.path, self._count_large(content))

        if not large:
            return fetch_small()
        other = in_thread(fetch_large)
        try:
            fetch_small()
            while wait([other], _REPORT_SECONDS).not_done:
                self._report()
            other.result()
        finally:
            self._stop.set()
            wait([other], _STOP_TIMEOUT)
        return self._report()

    def _count_small(self, content: Iterable[bytes]) -> Iterator[bytes]:
        for block in content:
            self._small_bytes += len(block)
            self._report()
            yield block

    def _count_large(self, content: Iterable[bytes]) -> Iterator[bytes]:
        for block in content:
            if self._stop.is_set():
                raise CancelledError
            self._large_bytes += len(block)
            yield block

    def _report(self) -> None:
        self._progress(self._small_bytes + self._large_bytes, self._total)
