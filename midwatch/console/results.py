"""What a run produced, ready to read: its reports, tables and pictures."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from markupsafe import escape

from midwatch.console.reading import KINDS, FileUrl, Reading, kind_of, reading
from midwatch.console.request_context import RequestContext
from midwatch.model.errors import Invalid, NotFound
from midwatch.model.runs.run import Record
from midwatch.model.units import KiB
from midwatch.service.workspaces import history, reads

_MAX_CONSIDERED = 1000
_MAX_OPENED = 8
_ORDER = list(dict.fromkeys(KINDS.values()))


class Extent(NamedTuple):
    """How much of a file is shown."""

    size: int
    rows: int


EXCERPT, PREVIEW, WHOLE = Extent(2 * KiB, 5), Extent(32 * KiB, 20), Extent(256 * KiB, 1000)


class Result(NamedTuple):
    path: str
    reading: Reading


def first_bytes(content: Iterable[bytes], size: int) -> bytes:
    start = b""
    for block in content:
        if len(start := start + block) >= size:
            break
    return start[:size]


def file_urls(req: RequestContext, workspace: str, version: int | None, run: str | None) -> FileUrl:
    def url(path: str, picture: bool) -> str:
        segments = ("files", workspace, *["picture"] * picture)
        return req.url(*segments, path=path, version=version, run=run)

    return url


def results_of(req: RequestContext, run: Record, extent: Extent) -> Iterator[Result]:
    """What it delivered comes first. A picture that a report has shown is not repeated."""
    shown, url = "", file_urls(req, run["workspace"], None, run["id"])
    for path in _candidates(req, run)[:_MAX_OPENED]:
        with suppress(NotFound, Invalid):  # It was pruned, or is a link.
            file, content = reads.read(*req.service_args, run["workspace"], path, run=run["id"])
            found = reading(path, first_bytes(content, extent.size), file["size"], extent.rows, url)
            if found and f'src="{escape(url(path, True))}"' not in shown:
                shown += str(found.html)
                yield Result(path, found)


def _candidates(req: RequestContext, run: Record) -> list[str]:
    try:
        sides = (*req.service_args, run["workspace"], None, None)
        changes = history.changes(*sides, run=run["id"], limit=_MAX_CONSIDERED, git_last=True)
    except NotFound:
        return []
    rejected = {file["path"] for file in run["files"]["rejected"]}
    written = {change["path"] for change in changes["items"] if change["after"]} - rejected
    documents = [path for path in written if kind_of(path) and "/." not in f"/{path}"]
    documents.sort(key=lambda path: (_ORDER.index(kind_of(path) or ""), path.count("/"), path))
    delivered = (file["path"] for each in run["deliveries"][:1] for file in each["files"])
    return list(dict.fromkeys([*filter(kind_of, delivered), *documents]))
