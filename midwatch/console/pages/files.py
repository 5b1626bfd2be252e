"""Workspaces: any version of a folder or a file, its history, and changing it."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, Any

from fastapi import Depends, Query, Response
from fastapi.responses import RedirectResponse

from midwatch.console.changes import changes_between
from midwatch.console.code import Highlighter
from midwatch.console.downloads import attachment, image_type
from midwatch.console.reading import reading
from midwatch.console.request_context import After, FormDep, RequestDep
from midwatch.console.results import WHOLE, file_urls, first_bytes
from midwatch.console.routing import Pages
from midwatch.model.access import Caller
from midwatch.model.errors import Invalid, NotFound
from midwatch.model.files import paths
from midwatch.model.files.types import DEFAULT_WORKSPACE, FileInfo, VersionInfo
from midwatch.model.page import Page
from midwatch.model.text.hidden_chars import lines_of, read
from midwatch.model.units import MiB, pluralize
from midwatch.service.context import Context
from midwatch.service.workspaces import edits, history, reads

router = Pages()

MAX_UPLOAD = 256 * MiB
_PREVIEW_LINES = 3000
_RECENT = 8


@dataclass
class Location:
    """A path in a workspace: at the head, in a version, or as a run left it."""

    req: RequestDep
    workspace: str
    path: str = ""
    version: Annotated[int | None, Query(ge=1, lt=2**31)] = None
    run: str | None = None

    def __post_init__(self) -> None:
        self.path = paths.to_text(paths.from_text(self.path))

    def url(self, *segments: str, **query: object) -> str:
        here = {"path": self.path, "version": self.version, "run": self.run}
        return self.req.url("files", self.workspace, *segments, **here | query)

    def breadcrumbs(self) -> list[tuple[str, str]]:
        names = self.path.split("/") if self.path else []
        return [(name, "/".join(names[: n + 1])) for n, name in enumerate(names)]

    def listing(self, path: str, after: str | None = None) -> Page[FileInfo]:
        return reads.folder(
            *self.service_args, path, version=self.version, run=self.run, after=after
        )

    def open(self) -> tuple[FileInfo, Iterator[bytes]]:
        return reads.read(*self.service_args, self.path, version=self.version, run=self.run)

    @property
    def service_args(self) -> tuple[Context, Caller, str, str]:
        return *self.req.service_args, self.workspace


LocationDep = Annotated[Location, Depends()]


@router.get("/files")
def list_workspaces(req: RequestDep, after: After = None) -> Response:
    found = reads.workspaces(*req.service_args, after)
    if len(found["items"]) < 2 and after is None:
        return req.redirect("files", next((w["name"] for w in found["items"]), DEFAULT_WORKSPACE))
    return req.page("workspaces.html", found=found)


@router.get("/files/{workspace}")
def browse(
    req: RequestDep,
    location: LocationDep,
    after: After = None,
    start: str = "",
    source: bool = False,
) -> Response:
    if start:  # The cursor is exclusive, so use a name that sorts just before `start`.
        after = f"{location.path}/{start[:-1]}{chr(max(1, ord(start[-1]) - 1))}\U0010ffff"
    versions = history.log(*location.service_args, location.path, limit=_RECENT)
    values: dict[str, Any] = {
        "location": location,
        "head": reads.workspace(*location.service_args),
        "versions": versions,
    }
    try:
        found = location.listing(location.path, after)
    except NotFound:
        if not versions["items"]:
            raise
        location.listing("")  # Raises if it is the version that is missing.
        return req.page("missing.html", **values, deletion=_deletion(location))
    lost = _lost_by_restore(location) if location.version and req.may("work") else []
    values |= {"lost": lost, "lost_key": _key_of(lost)}
    if [file["path"] for file in found["items"]] != [location.path]:
        return req.page("folder.html", **values, found=found, after=after, max_upload=MAX_UPLOAD)
    [file] = found["items"]
    return req.page("file.html", **values, file=file, **_preview(location, file, source=source))


@router.get("/files/{workspace}/history")
def show_history(req: RequestDep, location: LocationDep, after: After = None) -> Response:
    versions = history.log(*location.service_args, location.path, after=after, limit=50)
    return req.page("history.html", location=location, versions=versions)


@router.get("/files/{workspace}/changes")
def show_changes(
    req: RequestDep,
    location: LocationDep,
    old: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    after: After = None,
) -> Response:
    """What a run or a version changed, or with `old`, what has changed since that version."""
    pruned = False
    if location.run is None:
        location.version = (
            location.version or reads.workspace(*location.service_args)["version"] or 1
        )
        if old is None:
            earlier = history.log(*location.service_args, after=str(location.version), limit=1)
            old = next((version["version"] for version in earlier["items"]), 0)
            pruned = old != location.version - 1
    changes = changes_between(
        req, location.workspace, old, location.version, location.path, location.run, after
    )
    before = history.version_before(*req.service_args, location.run) if location.run else old
    return req.page(
        "changes.html", location=location, old=old, changes=changes, before=before, pruned=pruned
    )


@router.get("/files/{workspace}/download")
def download(location: LocationDep) -> Response:
    file, content = location.open()
    return attachment(location.path.rpartition("/")[2], content, size=file["size"])


@router.get("/files/{workspace}/picture")
def show_image(location: LocationDep) -> Response:
    file, content = location.open()
    first = next(content, b"")
    if (kind := image_type(first)) is None:
        raise Invalid("That is not a PNG, JPEG, GIF or WebP image; download it instead.")
    return attachment(location.path.rpartition("/")[2], chain([first], content), kind, file["size"])


@router.form("/files/{workspace}/upload", openapi_extra={"x-max-body-bytes": MAX_UPLOAD})
def upload(req: RequestDep, location: LocationDep, form: FormDep) -> Response:
    chosen = [file for file in form.files("file") if file.filename]
    if not chosen:
        raise Invalid("No file was chosen; choose one.")
    typed = form.texts("name")  # From the page's script, since a browser escapes `filename`.
    names = typed if len(typed) == len(chosen) else [_unescaped(f.filename or "") for f in chosen]
    folder = paths.to_text(paths.from_text(f"{location.path}/{form.text('folder').strip()}"))
    files = [
        (f"{folder}/{name}", iter(partial(file.file.read, MiB), b""))
        for name, file in zip(names, chosen, strict=True)
    ]
    before = reads.workspace(*location.service_args)["version"]
    result = edits.upload_all(*location.service_args, files)
    if result["version"] == before:
        return req.redirect("files", location.workspace, path=folder, done="unchanged")
    done = f"Uploaded {pluralize(len(files), 'file')}, as version {result['version']}."
    notice = req.notice(("good", done), *(("held", warning) for warning in result["warnings"]))
    return req.redirect("files", location.workspace, path=folder, notice=notice)


@router.form("/files/{workspace}/restore")
def restore(req: RequestDep, location: LocationDep, form: FormDep) -> Response:
    if location.version is None:
        raise Invalid("No version is named; choose one from the history.")
    if (lost := _lost_by_restore(location)) and form.text("lost") != _key_of(lost):
        text = "Nothing was restored, as newer files would go. Press Restore to see which."
        return RedirectResponse(location.url(notice=req.notice(("held", text))), 303)
    before = reads.workspace(*location.service_args)["version"]
    result = edits.restore(*location.service_args, location.version, location.path)
    done = "unchanged" if result["version"] == before else "restored"
    return req.redirect("files", location.workspace, path=location.path, done=done)


def _unescaped(filename: str) -> str:
    return filename.replace("%22", '"').replace("%0D", "\r").replace("%0A", "\n")


def _lost_by_restore(location: Location) -> list[str]:
    """The files of the head that restoring this version would remove."""
    changes = history.changes(
        *location.service_args, None, location.version, location.path, limit=sys.maxsize - 1
    )
    return [change["path"] for change in changes["items"] if not change["after"]]


def _key_of(lost: list[str]) -> str:
    return hashlib.sha256(ascii(lost).encode()).hexdigest()


def _deletion(location: Location) -> VersionInfo | None:
    """The version that deleted this path, unless it did not exist yet."""
    after = str(location.version + 1) if location.version else None
    found = history.log(*location.service_args, location.path, after=after, limit=1)["items"]
    return next((each for each in found if each["deleted"] and not location.run), None)


def _preview(location: Location, file: FileInfo, *, source: bool) -> dict[str, Any]:
    start = first_bytes(location.open()[1] if file["kind"] == "file" else (), WHOLE.size)
    url = file_urls(location.req, location.workspace, location.version, location.run)
    shown = reading(location.path, start, file["size"], WHOLE.rows, url)
    if shown and (shown.kind == "picture" or not source):
        return {"reading": shown, "has_two_views": shown.kind != "picture"}
    decoded = read(start)
    lines = [] if decoded.binary else lines_of(decoded.text)
    return {
        "reading": None,
        "has_two_views": shown is not None,
        "binary": decoded.binary,
        "lines": Highlighter().lines(location.path, lines[:_PREVIEW_LINES]),
        "cut": file["size"] > WHOLE.size or len(lines) > _PREVIEW_LINES,
    }
