"""The files that differ between two states of a workspace, the first few with their differences."""

from typing import NamedTuple

from midwatch.console.code import DiffRow, diff_rows
from midwatch.console.request_context import RequestContext
from midwatch.model.files.types import FileChange
from midwatch.model.text.hidden_chars import lines_of
from midwatch.service.workspaces import history

_LISTED = 100
_UNFOLDED, _UNFOLDED_ROWS = 8, 60  # Where there are several. One file alone is shown whole.


class Changed(NamedTuple):
    file: FileChange
    rows: list[DiffRow]
    more: bool  # Its own page shows more.
    note: str | None = None


class Changes(NamedTuple):
    files: list[Changed]
    next: str | None


def changes_between(
    visit: RequestContext,
    workspace: str,
    old: int | None = None,
    new: int | None = None,
    path: str = "",
    run: str | None = None,
    after: str | None = None,
) -> Changes:
    sides = (*visit.asking, workspace, old, new)
    page = history.changes(*sides, path, run=run, after=after, limit=_LISTED)
    found = []
    for file in page["items"][:_UNFOLDED]:
        text = history.patch(*sides, file["path"], run=run)["text"]
        if not text:
            why = "Not text, or too large to compare." if text is None else "No line differs."
            found.append(Changed(file, [], False, why))
            continue
        # The two titles hold the file's name, which may hold newlines.
        titles = 2 + file["path"].count("\n") * (bool(file["before"]) + bool(file["after"]))
        rows = list(diff_rows(lines_of(text.replace("\r\n", "\n"))[titles:]))
        shown = rows if file["path"] == path else rows[:_UNFOLDED_ROWS]
        found.append(Changed(file, shown, len(shown) < len(rows)))
    return Changes(found + [Changed(f, [], True) for f in page["items"][_UNFOLDED:]], page["next"])
