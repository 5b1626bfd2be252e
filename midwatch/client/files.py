"""The client's calls for workspaces. Paths are text; a byte that is not UTF-8 reads `\\xff`."""

import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from midwatch.client.connection import Namespace
from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.types import (
    DEFAULT_WORKSPACE,
    FileChange,
    FileInfo,
    Patch,
    Progress,
    Pruned,
    Pulled,
    Pushed,
    Synced,
    Verified,
    VersionInfo,
    WorkspaceInfo,
    file_info,
)
from midwatch.model.names import check_name

if TYPE_CHECKING:
    from midwatch.client.folder.disk import Disk
    from midwatch.client.folder.remote import Remote

Folder = str | os.PathLike[str]


class Files(Namespace):
    def push(
        self,
        folder: Folder,
        *,
        workspace: str = DEFAULT_WORKSPACE,
        delete: bool = False,
        progress: Progress | None = None,
    ) -> Pushed:
        """Commit what has changed in a local folder. Only with `delete` are files removed."""
        from midwatch.client.folder.push import Push

        return Push(self._remote(workspace), _disk(folder), delete=delete, progress=progress).send()

    def pull(
        self,
        folder: Folder,
        *,
        workspace: str = DEFAULT_WORKSPACE,
        version: int | None = None,
        run: str | None = None,
        progress: Progress | None = None,
    ) -> Pulled:
        """Bring a local folder to the head, a version, or a run's files. Local edits are kept."""
        from midwatch.client.folder.pull import Pull

        if run:
            record = self._call("GET", "runs", run)
            workspace, run = record["workspace"], record["id"]
        return Pull(self._remote(workspace), _disk(folder), progress=progress).run(version, run)

    def watch(
        self,
        folder: Folder,
        *,
        workspace: str = DEFAULT_WORKSPACE,
        stop: threading.Event | None = None,
    ) -> Iterator[Synced]:
        """Keep a local folder and the workspace in sync for as long as this is iterated."""
        from midwatch.client.folder.watch import Watch

        return Watch(self._remote(workspace), _disk(folder), stop).run()

    def workspaces(self) -> list[WorkspaceInfo]:
        return [*self._pages("workspaces")]

    def ls(
        self,
        path: str = "",
        *,
        workspace: str = DEFAULT_WORKSPACE,
        version: int | None = None,
        run: str | None = None,
        recursive: bool = True,
    ) -> list[FileInfo]:
        """Every file and link below a path; or, if not `recursive`, what that one folder holds."""
        selector: dict[str, Any] = {"path": _text(path), "version": version, "run": run}
        if not recursive:
            return list(
                self._connection.pages(self._path(workspace, "files"), limit=1000, **selector)
            )
        entries = self._remote(workspace).manifest(**selector)[1].values()
        return [file_info(entry) for entry in entries if entry.kind is not Kind.FOLDER]

    def stream(
        self,
        path: str,
        *,
        workspace: str = DEFAULT_WORKSPACE,
        version: int | None = None,
        run: str | None = None,
    ) -> Iterator[bytes]:
        """A file's content, piece by piece."""
        from midwatch.model.files.tree import check_file

        wanted = [paths.from_text(path)]
        for entry, content in self._remote(workspace).download(wanted, version=version, run=run):
            check_file(entry)
            yield from content

    def read(
        self,
        path: str,
        *,
        workspace: str = DEFAULT_WORKSPACE,
        version: int | None = None,
        run: str | None = None,
    ) -> bytes:
        return b"".join(self.stream(path, workspace=workspace, version=version, run=run))

    def write(
        self, path: str, content: bytes | Iterable[bytes], *, workspace: str = DEFAULT_WORKSPACE
    ) -> Pushed:
        """Commit one file, replacing any file at that path."""
        request = {"params": {"path": _text(path)}, "content": content}
        return cast(
            Pushed, self._connection.call("PUT", self._path(workspace, "content"), **request)
        )

    def log(self, path: str = "", *, workspace: str = DEFAULT_WORKSPACE) -> Iterator[VersionInfo]:
        """Versions, newest first: all, or those that changed a path."""
        return self._connection.pages(self._path(workspace, "versions"), path=_text(path))

    def diff(
        self,
        old: int | None = None,
        new: int | None = None,
        path: str = "",
        *,
        workspace: str = DEFAULT_WORKSPACE,
        run: str | None = None,
    ) -> Iterator[FileChange]:
        """How two versions differ, where None is the head; or what a run changed or proposes."""
        params: dict[str, Any] = {"old": old, "new": new, "run": run, "path": _text(path)}
        return self._connection.pages(self._path(workspace, "changes"), limit=20_000, **params)

    def patch(
        self,
        old: int | None,
        new: int | None,
        path: str,
        *,
        workspace: str = DEFAULT_WORKSPACE,
        run: str | None = None,
    ) -> Patch:
        """How one file differs between two versions, or with `run`, what that run did to it."""
        params = {"old": old, "new": new, "run": run, "path": _text(path)}
        return cast(
            Patch, self._connection.call("GET", self._path(workspace, "patch"), params=params)
        )

    def restore(
        self, version: int, path: str = "", *, workspace: str = DEFAULT_WORKSPACE
    ) -> Pushed:
        """Make a new version in which a path, or everything, is as it was then."""
        body = {"version": version, "path": _text(path)}
        return cast(
            Pushed, self._connection.call("POST", self._path(workspace, "restore"), json=body)
        )

    def verify(self, *, workspace: str | None = None) -> Verified:
        """Read back the versions of one workspace, or of all."""
        return cast(Verified, self._maintenance("verify", workspace=workspace))

    def prune(
        self, keep: str, *, workspace: str | None = DEFAULT_WORKSPACE, logs: bool = False
    ) -> Pruned:
        """Permanently remove versions older than `keep`, such as "30d". None is all workspaces.

        Unused skills go too and, with `logs`, the logs of the runs that ended that long ago.
        """
        return cast(Pruned, self._maintenance("prune", keep=keep, workspace=workspace, logs=logs))

    def _maintenance(self, action: str, **params: str | bool | None) -> Any:
        return self._call("POST", "storage", action, params=params, timeout=None)

    def _path(self, workspace: str, segment: str) -> str:
        return self._connection.path("workspaces", check_name("workspace", workspace), segment)

    def _remote(self, workspace: str) -> "Remote":
        from midwatch.client.folder.remote import Remote

        return Remote(self._connection, check_name("workspace", workspace))


def _disk(folder: Folder) -> "Disk":
    from midwatch.client.folder.disk import Disk

    return Disk(Path(folder))


def _text(path: str) -> str:
    """Escape the surrogates that Python makes of a non-UTF-8 argument: a URL cannot hold them."""
    return paths.to_text(paths.from_text(path))
