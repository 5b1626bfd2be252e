"""Workspaces: any version of a folder or a file, its history, and changing it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, Any

from fastapi import Depends, Query, Response

from midwatch.console.changes import changes_between
from midwatch.console.code import Highlighter
from midwatch.console.downloads import attachment, picture_type
from midwatch.console.request_context import After, FormDep, RequestContext, VisitDep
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
class Place:
    """A path in a workspace: at the head, in a version, or as a run left it."""

    visit: VisitDep
    workspace: str
    path: str = ""
    version: Annotated[int | None, Query(ge=1, lt=2**31)] = None
    run: str | None = None

    def __post_init__(self) -> None:
        self.path = paths.to_text(paths.from_text(self.path))

    def url(self, *steps: str, **query: object) -> str:
        here = {"path": self.path, "version": self.version, "run": self.run}
        return self.visit.url("files", self.workspace, *steps, **here | query)

    def crumbs(self) -> list[tuple[str, str]]:
        names = self.path.split("/") if self.path else []
        return [(name, "/".join(names[: n + 1])) for n, name in enumerate(names)]

    def open(self) -> tuple[FileInfo, Iterator[bytes]]:
        return reads.read(*self.asking, self.path, version=self.version, run=self.run)

    @property
    def asking(self) -> tuple[Context, Caller, str, str]:
        return *self.visit.asking, self.workspace


PlaceDep = Annotated[Place, Depends()]


@router.get("/files")
def list_workspaces(visit: VisitDep, after: After = None) -> Response:
    found = reads.workspaces(*visit.asking, after)
    if len(found["items"]) < 2 and after is None:
        return visit.go("files", next((w["name"] for w in found["items"]), DEFAULT_WORKSPACE))
    return visit.page("workspaces.html", found=found)


@router.get("/files/{workspace}")
def browse(visit: VisitDep, place: PlaceDep, after: After = None, start: str = "") -> Response:
    if start:  # A page begins after a name, so this is one that comes just before it.
        after = f"{place.path}/{start[:-1]}{chr(max(1, ord(start[-1]) - 1))}\U0010ffff"
    found = reads.folder(
        *place.asking, place.path, version=place.version, run=place.run, after=after
    )
    values = {
        "place": place,
        "head": reads.workspace(*place.asking),
        "versions": history.log(*place.asking, place.path, limit=_RECENT),
    }
    if [file["path"] for file in found["items"]] != [place.path]:
        return visit.page("folder.html", **values, found=found, after=after, most=MAX_UPLOAD)
    [file] = found["items"]
    return visit.page("file.html", **values, file=file, **_preview(place, file))


@router.get("/files/{workspace}/history")
def show_history(visit: VisitDep, place: PlaceDep, after: After = None) -> Response:
    versions = history.log(*place.asking, place.path, after=after, limit=50)
    return visit.page("history.html", place=place, versions=versions)


@router.get("/files/{workspace}/changes")
def show_changes(
    visit: VisitDep,
    place: PlaceDep,
    old: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    after: After = None,
) -> Response:
    """What a run or a version changed, or with `old`, what has changed since that version."""
    if place.run is None:
        place.version = place.version or reads.workspace(*place.asking)["version"] or 1
        old = place.version - 1 if old is None else old
    changes = changes_between(
        visit, place.workspace, old, place.version, place.path, place.run, after
    )
    return visit.page("changes.html", place=place, old=old, changes=changes)


@router.get("/files/{workspace}/download")
def download(place: PlaceDep) -> Response:
    file, content = place.open()
    return attachment(place.path.rpartition("/")[2], content, size=file["size"])


@router.get("/files/{workspace}/picture")
def show_picture(place: PlaceDep) -> Response:
    file, content = place.open()
    first = next(content, b"")
    if (kind := picture_type(first)) is None:
        raise Invalid("That is no PNG, JPEG, GIF or WebP picture; download it instead.")
    return attachment(place.path.rpartition("/")[2], chain([first], content), kind, file["size"])


@router.form("/files/{workspace}/upload", openapi_extra={"x-max-body-bytes": MAX_UPLOAD})
def upload(visit: VisitDep, place: PlaceDep, form: FormDep) -> Response:
    chosen = [file for file in form.files("file") if file.filename]
    if not chosen:
        raise Invalid("No file was chosen; choose one.")
    before = reads.workspace(*place.asking)["version"]
    for file in chosen:
        content = iter(partial(file.file.read, MiB), b"")
        result = edits.upload(*place.asking, f"{place.path}/{file.filename}", content)
    return _at_head(visit, place, result, before, "uploaded")


@router.form("/files/{workspace}/restore")
def restore(visit: VisitDep, place: PlaceDep) -> Response:
    if place.version is None:
        raise Invalid("No version is named; choose one from the history.")
    before = reads.workspace(*place.asking)["version"]
    result = edits.restore(*place.asking, place.version, place.path)
    return _at_head(visit, place, result, before, "restored")


def _at_head(
    visit: RequestContext, place: Place, result: Pushed, before: int | None, done: str
) -> Response:
    done = "unchanged" if result["version"] == before else done
    return visit.go("files", place.workspace, path=place.path, done=done)


def _preview(place: Place, file: FileInfo) -> dict[str, Any]:
    start = b""
    for block in place.open()[1] if file["kind"] == "file" else ():
        if len(start := start + block) > _PREVIEW:
            break
    reading = read(start[:_PREVIEW])
    lines = [] if reading.binary else lines_of(reading.text)
    return {
        "picture": picture_type(start) is not None,
        "binary": reading.binary,
        "lines": Highlighter().lines(place.path, lines[:_PREVIEW_LINES]),
        "cut": file["size"] > _PREVIEW or len(lines) > _PREVIEW_LINES,
    }
