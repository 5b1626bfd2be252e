"""Small and large files side by side: the small keep this machine busy, the large the server."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing, contextmanager

from midwatch.client.folder.remote import Remote
from midwatch.model.files.entry import Entry
from midwatch.model.files.types import Progress
from midwatch.model.units import MiB

LARGE = 16 * MiB

_REPORT_EVERY = 0.1
_TIME_TO_STOP = 1.0


class ParallelDownload:
    """`progress` is called on the caller's thread alone, and `write` on two at once.

    When `run` raises, one call of `write` may still be waiting for a silent server.
    """

    def __init__(self, remote: Remote, files: list[Entry], progress: Progress) -> None:
        self._remote, self._files, self._progress = remote, files, progress
        self._total = sum(file.size for file in files)
        self._done_here = self._done_beside = 0
        self._stop = threading.Event()

    def run(
        self, write: Callable[[bytes, Iterator[bytes]], None], **which: int | str | None
    ) -> None:
        small = [file.path for file in self._files if file.size < LARGE]
        large = [file for file in self._files if file.size >= LARGE]

        def fetch_small() -> None:
            for entry, content in self._remote.download(small, **which):
                write(entry.path, self._counted_here(content))

        def fetch_large() -> None:
            for file in large:
                with closing(self._remote.content(file, **which)) as content:
                    write(file.path, self._counted_beside(content))

        if not large:
            return fetch_small()
        with _beside(fetch_large, self._stop) as other:
            fetch_small()
            while wait([other], _REPORT_EVERY).not_done:
                self._report()
            other.result()
        return self._report()

    def _counted_here(self, content: Iterable[bytes]) -> Iterator[bytes]:
        for block in content:
            self._done_here += len(block)
            self._report()
            yield block

    def _counted_beside(self, content: Iterable[bytes]) -> Iterator[bytes]:
        for block in content:
            if self._stop.is_set():
                raise CancelledError
            self._done_beside += len(block)
            yield block

    def _report(self) -> None:
        self._progress(self._done_here + self._done_beside, self._total)


@contextmanager
def _beside(work: Callable[[], None], stop: threading.Event) -> Iterator[Future[None]]:
    """Not on an executor's thread, which a silent server could keep alive after Ctrl-C."""
    outcome = Future[None]()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="large-files", daemon=True).start()
    try:
        yield outcome
    finally:
        stop.set()
        wait([outcome], _TIME_TO_STOP)
