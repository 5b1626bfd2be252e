"""Keeps a folder and a workspace in sync, both ways."""

import os
import threading
import time
from collections.abc import Iterator

import watchfiles
from watchfiles._rust_notify import WatchfilesRustInternalError

from midwatch.client.folder.disk import Disk
from midwatch.client.folder.pull import Pull
from midwatch.client.folder.push import Push
from midwatch.client.folder.remote import Remote
from midwatch.client.folder.state import State
from midwatch.model.errors import Conflict, Invalid, OverLimit, Unavailable
from midwatch.model.files.ignore import is_reserved
from midwatch.model.files.merge import is_bulk_delete
from midwatch.model.files.tree import is_folder
from midwatch.model.files.types import Pulled, Pushed, Synced

_POLL_MS = 500
_RETRY_SECONDS = 3


class Watch:
    def __init__(self, remote: Remote, disk: Disk, stop: threading.Event | None) -> None:
        self._remote, self._disk, self._stop = remote, disk, stop
        self._touched: set[bytes] = set()
        self._all_touched = True
        self._pulled: int | None = None

    def run(self) -> Iterator[Synced]:
        self._disk.folder.mkdir(parents=True, exist_ok=True)
        if not State(self._disk, self._remote).known:
            # Pull first, so that files on both sides end as a conflict and neither is overwritten.
            yield from self._pull()
        last_error, retry_at = "", 0.0
        for _ in self._wakeups():
            if time.monotonic() < retry_at:
                continue
            try:
                yield from self._push()
                if self._remote.info()["version"] != self._pulled:
                    yield from self._pull()
                last_error = ""
            except (Invalid, OverLimit, Unavailable, OSError) as error:
                retry_at = time.monotonic() + _RETRY_SECONDS
                if last_error != (last_error := str(error)):
                    yield Synced("wait", None, last_error)

    def _wakeups(self) -> Iterator[None]:
        """Yields after each burst of local changes, and at each poll interval."""
        root = os.fsencode(self._disk.folder.resolve())
        while not (self._stop and self._stop.is_set()):
            try:
                for changes in watchfiles.watch(
                    os.fsdecode(root),
                    watch_filter=None,
                    debounce=_POLL_MS,
                    rust_timeout=_POLL_MS,
                    yield_on_timeout=True,
                    stop_event=self._stop,
                ):
                    found = (os.path.relpath(os.fsencode(path), root) for _, path in changes)
                    relative = (path.replace(os.fsencode(os.sep), b"/") for path in found)
                    self._touched.update(path for path in relative if not is_reserved(path))
                    yield
            except WatchfilesRustInternalError:
                # watchfiles fails on a name that is not UTF-8, and loses the other changes.
                self._all_touched = True

    def _push(self) -> Iterator[Synced]:
        if not (self._all_touched or self._touched):
            return
        must_hash = (lambda _: True) if self._all_touched else self._touched.__contains__
        push = Push(self._remote, self._disk, delete=True, must_hash=must_hash)
        removed = sum(not is_folder(entry) for entry in push.removed)
        files = sum(not is_folder(entry) for entry in push.state.entries.values())
        if not push.state.known or is_bulk_delete(removed, files):
            raise Conflict(
                f"Much of {self._disk.folder}, or its .midwatch folder, was deleted, so watching "
                "has stopped; `files pull` brings it back, and `files push --delete` confirms it."
            )
        pushed = push.send()
        self._touched, self._all_touched = set(), False
        yield from _events("push", pushed)

    def _pull(self) -> Iterator[Synced]:
        pulled = Pull(self._remote, self._disk, restore_deleted=False).run()
        self._pulled = pulled["version"]
        yield from _events("pull", pulled)


def _events(direction: str, result: Pushed | Pulled) -> Iterator[Synced]:
    if result["added"] or result["changed"] or result["deleted"] or result["conflicts"]:
        yield Synced(direction, result)
