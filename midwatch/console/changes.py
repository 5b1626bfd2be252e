"""The files that differ between two states of a workspace, the first few with their diffs."""

from itertools import islice
from typing import NamedTuple

from midwatch.console.code import DiffRow, diff_rows
from midwatch.console.request_context import RequestContext
from midwatch.model.files.types import FileChange
from midwatch.model.text.hidden_chars import lines_of
from midwatch.service.workspaces import history

_PAGE_SIZE = 100
_MAX_DIFFS, _MAX_DIFF_ROWS = 8, 60  # For lists.
_MAX_FULL_ROWS = 10_000  # For a single file.


class Changed(NamedTuple):
    file: FileChange
    rows: list[DiffRow]
    more: bool  # Its own page shows more.
    note: str | None = None


class Changes(NamedTuple):
    files: list[Changed]
    next: str | None


def changes_between(
    req: RequestContext,
    workspace: str,
    old: int | None = None,
    new: int | None = None,
    path: str = "",
    run: str | None = None,
    after: str | None = None,
) -> Changes:
    sides = (*req.service_args, workspace, old, new)
    # Git's own files come last, so that the first diffs are those that a person can read.
    page = history.changes(*sides, path, run=run, after=after, limit=_PAGE_SIZE, git_last=True)
    found = []
    for file in page["items"][:_MAX_DIFFS]:
        text = history.patch(*sides, file["path"], run=run)["text"]
        if not text:
            why = "Not text, or too large to compare." if text is None else "No line differs."
            found.append(Changed(file, [], False, why))
            continue
        # The diff's two header lines hold the file's name, which may hold newlines.
        header_lines = 2 + file["path"].count("\n") * (bool(file["before"]) + bool(file["after"]))
        lines = lines_of(text.replace("\r\n", "\n"))[header_lines:]
        rows = list(islice(diff_rows(lines), _MAX_FULL_ROWS + 1))
        shown = rows[: _MAX_FULL_ROWS if file["path"] == path else _MAX_DIFF_ROWS]
        if len(shown) < len(rows) and file["path"] == path:
            found.append(Changed(file, shown, False, "Only the start of its diff is shown."))
        else:
            found.append(Changed(file, shown, len(shown) < len(rows)))
    return Changes(found + [Changed(f, [], True) for f in page["items"][_MAX_DIFFS:]], page["next"])
