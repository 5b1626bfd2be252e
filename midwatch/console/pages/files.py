"""Workspaces: any version of a folder or a file, its history, and changing it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, Any

from fastapi import Depends, Query, Response

from midwatch.console.changes import changes_between
from midwatch.console.code import Highlighter
from midwatch.console.downloads import attachment, image_type
from midwatch.console.request_context import After, FormDep, RequestContext, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.access import Caller
from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.files.types import DEFAULT_WORKSPACE, FileInfo, Pushed
from midwatch.model.text.hidden_chars import lines_of, read
from midwatch.model.units import KiB, MiB
from midwatch.service.context import Context
from midwatch.service.workspaces import edits, history, reads

router = Pages()

MAX_UPLOAD = 256 * MiB
_PREVIEW, _PREVIEW_LINES = 256 * KiB, 3000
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
    req: RequestDep, location: LocationDep, after: After = None, start: str = ""
) -> Response:
    if start:  # The cursor is exclusive, so use a name that sorts just before `start`.
        after = f"{location.path}/{start[:-1]}{chr(max(1, ord(start[-1]) - 1))}\U0010ffff"
    found = reads.folder(
        *location.service_args,
        location.path,
        version=location.version,
        run=location.run,
        after=after,
    )
    values = {
        "location": location,
        "head": reads.workspace(*location.service_args),
        "versions": history.log(*location.service_args, location.path, limit=_RECENT),
    }
    if [file["path"] for file in found["items"]] != [location.path]:
        return req.page("folder.html", **values, found=found, after=after, max_upload=MAX_UPLOAD)
    [file] = found["items"]
    return req.page("file.html", **values, file=file, **_preview(location, file))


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
    if location.run is None:
        location.version = (
            location.version or reads.workspace(*location.service_args)["version"] or 1
        )
        old = location.version - 1 if old is None else old
    changes = changes_between(
        req, location.workspace, old, location.version, location.path, location.run, after
    )
    return req.page("changes.html", location=location, old=old, changes=changes)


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
    before = reads.workspace(*location.service_args)["version"]
    for file in chosen:
        content = iter(partial(file.file.read, MiB), b"")
        result = edits.upload(*location.service_args, f"{location.path}/{file.filename}", content)
    return _redirect_to_head(req, location, result, before, "uploaded")


@router.form("/files/{workspace}/restore")
def restore(req: RequestDep, location: LocationDep) -> Response:
    if location.version is None:
        raise Invalid("No version is named; choose one from the history.")
    before = reads.workspace(*location.service_args)["version"]
    result = edits.restore(*location.service_args, location.version, location.path)
    return _redirect_to_head(req, location, result, before, "restored")


def _redirect_to_head(
    req: RequestContext, location: Location, result: Pushed, before: int | None, done: str
) -> Response:
    done = "unchanged" if result["version"] == before else done
    return req.redirect("files", location.workspace, path=location.path, done=done)


def _preview(location: Location, file: FileInfo) -> dict[str, Any]:
    start = b""
    for block in location.open()[1] if file["kind"] == "file" else ():
        if len(start := start + block) > _PREVIEW:
            break
    reading = read(start[:_PREVIEW])
    lines = [] if reading.binary else lines_of(reading.text)
    return {
        "picture": image_type(start) is not None,
        "binary": reading.binary,
        "lines": Highlighter().lines(location.path, lines[:_PREVIEW_LINES]),
        "cut": file["size"] > _PREVIEW or len(lines) > _PREVIEW_LINES,
    }
