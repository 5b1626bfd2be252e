"""Lays out a review for a terminal.

Text from the task's author always follows a margin, even on wrapped lines, so it cannot imitate
a heading. The summary comes last, so that it is still on screen at the prompt.
"""

import shutil
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from midwatch.model.review.types import Permission, Review, Source, TryReview, approval_status
from midwatch.model.units import rounded_size

_MARKS = {"added": "+", "removed": "-", "changed": "~", None: " "}
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_MAX_BLANK = 3  # More blank lines could push earlier code out of the terminal's scrollback.


class Row(NamedTuple):
    margin: str
    text: str = ""
    colour: str | None = None


def rows(review: Review) -> Iterator[Row]:
    """The review's rows, wrapped to the terminal's width."""
    return _wrapped(_unwrapped_rows(review, approval_status(review)))


def try_rows(review: TryReview) -> Iterator[Row]:
    """The whole review before the first try, and after that only what has changed."""
    if review["last_try"] is None:
        return _wrapped(_unwrapped_rows(review, "This approves it for one run only."))
    return _wrapped(_since_last_try(review))


def _wrapped(unwrapped: Iterator[Row]) -> Iterator[Row]:
    width = shutil.get_terminal_size((120, 24)).columns
    for margin, text, colour in unwrapped:
        for index, part in enumerate(_wrap(text.expandtabs(4), max(20, width - len(margin)))):
            hanging = " " * (len(margin) - 2) + ("┆ " if margin.endswith("│ ") else "  ")
            yield Row(hanging if index else margin, part, colour)


def _unwrapped_rows(review: Review, status: str) -> Iterator[Row]:
    present = [source for source in review["sources"] if source["change"] != "removed"]
    for source in present:
        yield from _listing(source)
    if changed := [source for source in review["sources"] if source["change"]]:
        yield from _heading("Changes from the approved revision")
        for source in changed:
            yield from _diff(source)
    yield from _permissions(review["permissions"])
    yield from _flags(review)
    yield from _heading(f"Task {review['task']}")
    if review["description"]:
        yield Row("  Its SKILL.md says: ", review["description"])
    yield Row("  ", status)
    yield Row(f"  {review['digest']}")


def _since_last_try(review: TryReview) -> Iterator[Row]:
    changed = [source for source in review["sources"] if source["change"]]
    what = "Changes" if changed else "Nothing has changed"
    yield from _heading(f"{what} since your last try, {review['last_try']}")
    for source in changed:
        yield from _diff(source)
    if permissions := [each for each in review["permissions"] if each["change"]]:
        yield from _permissions(permissions)
    if review["flags"]:
        yield from _flags(review)


def _permissions(permissions: list[Permission]) -> Iterator[Row]:
    yield from _heading("Permissions")
    for topic, group in groupby(permissions, lambda permission: permission["topic"]):
        for index, permission in enumerate(group):
            mark = _MARKS[permission["change"]]
            margin = f"  {'' if index else topic:<8}{mark} "
            yield Row(margin, permission["words"], _COLOURS.get(mark))


def _heading(title: str) -> Iterator[Row]:
    yield Row("")
    yield Row(title, colour="bold")


def _listing(source: Source) -> Iterator[Row]:
    yield Row("")
    yield Row("── ", f"{source['place']}{_file_details(source)}", "bold")
    numbered = enumerate(source["lines"], 1)
    for blank, group in groupby(numbered, lambda line: not line[1].strip()):
        lines = list(group)
        if blank and len(lines) > _MAX_BLANK:
            yield Row(f"      ({len(lines)} blank lines)")
        else:
            yield from (Row(f"{'' if source['binary'] else n:>5} │ ", line) for n, line in lines)


def _file_details(source: Source) -> str:
    if not source["place"].startswith("/"):
        return ""
    binary = source["binary"] and f"binary, sha256 {source['sha256']}; only its text is shown"
    details = (
        rounded_size(source["size"]),
        source["executable"] and "executable",
        source["note"],
        binary,
    )
    return f" ({', '.join(detail for detail in details if detail)})"


def _diff(source: Source) -> Iterator[Row]:
    yield Row(f"  {source['change']} ", source["place"], "bold")
    if source["change"] == "changed" and not source["diff"]:
        yield Row("      (only in its mode, its line ends, or bytes that are not text)")
    for line in source["diff"]:
        yield Row("      │ ", line, _COLOURS.get(line[0]))


def _flags(review: Review) -> Iterator[Row]:
    flags = review["flags"]
    yield from _heading(f"Red flags: {len(flags) or 'none'}")
    for flag in flags:
        place = flag["place"] + (f":{flag['line']}" if flag["line"] else "")
        yield Row("  ! ", f"{place}: {flag['message']}", "red")
        if flag["excerpt"]:
            yield Row("      │ ", flag["excerpt"])


def _wrap(text: str, width: int) -> Iterator[str]:
    start = used = 0
    for at, char in enumerate(text):
        cells = 1 if char.isascii() or unicodedata.east_asian_width(char) in ("N", "Na", "H") else 2
        if used + cells > width:
            yield text[start:at]
            start, used = at, 0
        used += cells
    yield text[start:]
