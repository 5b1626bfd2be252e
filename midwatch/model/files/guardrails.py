"""Heuristics that flag a job's new files: duplicates of existing ones, and future dates."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import islice

from midwatch.model.files import paths
from midwatch.model.files.entry import Kind
from midwatch.model.files.tree import Change, Node
from midwatch.model.text.escape import visible
from midwatch.model.units import KiB

INDEX_PATH = "/midwatch/files.txt"
NOT_READ = "not_read"  # The reason that `read_first` gives.

# Tools generate these folders, and any with a _TOOL_MARKER. Duplicates are normal there.
_TOOL_FOLDERS = frozenset(
    b".git .hg .svn .cache .npm .tox .terraform .mypy_cache .pytest_cache .ruff_cache __pycache__ "
    b"node_modules site-packages dist-packages vendor build dist target "
    b".cargo .rustup .m2 .gradle".split()
)
_TOOL_PATH = re.compile(rb"\.git/|(?:^|/)pkg/(?:mod|sumdb)/")  # Bare repositories; Go's modules.
_TOOL_MARKER = re.compile(rb"(?:^|/)(?:\.git|\.hg|pyvenv\.cfg|CACHEDIR\.TAG|[^/]+\.dist-info)$")

_COPY_AFFIX = re.compile(
    rb"^copy of |(?: ?\(\d{1,3}\)|[ _.-](?:v\d{1,3}|(?:copy|new|old|final|backup|bak|updated|fixed"
    rb"|revised)(?: ?\d{1,3})?))+(?=(?:\.[^.]*)?$)"
)
_DATE = re.compile(rb"(?<![0-9A-Za-z])(20\d\d)([-_./]?)(\d\d)\2(\d\d)(?![0-9A-SU-Za-z])")
_MONTH = re.compile(rb"(?<![0-9A-Za-z])20\d\d[-_/](?:W?\d\d|Q\d)(?!\d)")
_DATE_HEADER = re.compile(
    rb"(?im)^\W{0,8}(?:date|created|generated|(?:last )?updated)(?![a-z])(.*)"
)
_NUMBERS = re.compile(rb"\d+")

_MAX_CLOCK_SKEW = timedelta(minutes=5)
_MIN_DUPLICATE_SIZE = 64  # Smaller files are often equal by chance.
_MAX_TEXT_SIZE = 64 * KiB
_MAX_TEXTS, _MAX_CANDIDATES = 100, 4
_MIN_SIMILARITY = 0.8


@dataclass(frozen=True)
class Flag:
    path: bytes
    reason: str  # duplicate, future_date or not_read
    why: str

    def __str__(self) -> str:
        return f"{paths.to_text(self.path)} {self.why}."


def index(listing: Iterable[tuple[bytes, Node]]) -> bytes:
    """List the existing files, so that the job can check before it creates another."""
    return "".join(
        visible(paths.to_text(path)) + "\n"
        for path, node in listing
        if node.kind is not Kind.FOLDER and not in_tool_folder(path)
    ).encode()


def review(
    new: Mapping[bytes, Node],
    old: Mapping[bytes, Node],
    now: datetime,
    read: Callable[[list[Node]], list[bytes]],
) -> list[Flag]:
    """Flag files in `new`. `old` has the other files, and `now` is in the task's time zone."""
    tools = _marked_tool_folders(new)
    if b"" in tools:
        return []
    # A workspace that is itself a repository is still where the job does its own work.
    tools |= _marked_tool_folders(old)
    new, old = (
        {path: node for path, node in side.items() if _is_authored(path, node, tools)}
        for side in (new, old)
    )
    flags = {flag.path: flag for flag in _by_name_and_hash(new, old, now)}
    texts = (p for p, node in new.items() if p not in flags and node.size <= _MAX_TEXT_SIZE)
    candidates = {path: _candidates(path, new[path], old) for path in islice(texts, _MAX_TEXTS)}
    wanted = {p: new.get(p) or old[p] for path, some in candidates.items() for p in (path, *some)}
    content = dict(zip(wanted, read(list(wanted.values())), strict=True))
    for path, some in candidates.items():
        dates = _DATE_HEADER.findall(b"\n".join(content[path].split(b"\n", 10)[:10]))
        if day := _future_day(b" ".join(dates), now):
            flags[path] = Flag(path, "future_date", f"is dated {day}, which is in the future")
        elif original := next((p for p in some if _nearly_equal(content[path], content[p])), None):
            name = paths.to_text(original)
            flags[path] = Flag(path, "duplicate", f"has nearly the text of {name}")
    return [flags[path] for path in sorted(flags)]


def held_back(flags: list[Flag], changes: list[Change]) -> dict[bytes, str]:
    """The paths to keep out of the commit, with the reason for each.

    These are the flagged files, and the deleted files that may have been renamed to them.
    """
    reasons = {flag.path: flag.reason for flag in flags}
    held, traits, committed = {}, dict[tuple[str, bytes], str](), set()
    for path, before, after in changes:
        if after and not before and path in reasons:
            held[path] = reasons[path]
            traits |= dict.fromkeys(_traits(path, after), reasons[path])
        elif after and reasons.get(path) == NOT_READ:
            held[path] = traits["content", after.sha256] = NOT_READ
        elif after:
            committed.add(after.sha256)
    for path, before, after in changes:
        if after or not before or before.kind is not Kind.FILE or before.sha256 in committed:
            continue
        if shared := [trait for trait in _traits(path, before) if trait in traits]:
            held[path] = traits[shared[-1]]
    return held


def _traits(path: bytes, node: Node) -> list[tuple[str, bytes]]:
    """A file that was renamed, and perhaps edited too, keeps at least one of these."""
    folder, name = paths.split(path)
    return [("folder", folder), ("name", name), ("content", node.sha256)]


def _marked_tool_folders(listing: Mapping[bytes, Node]) -> set[bytes]:
    """The folders that hold a tool's marker. In a bare repository it is `HEAD` and `objects`."""
    return {
        paths.split(path)[0]
        for path in listing
        if _TOOL_MARKER.search(path)
        or (paths.split(path)[1] == b"HEAD" and path.removesuffix(b"HEAD") + b"objects" in listing)
    }


def in_tool_folder(path: bytes) -> bool:
    return not _TOOL_FOLDERS.isdisjoint(path.split(b"/")[:-1]) or bool(_TOOL_PATH.search(path))


def _is_authored(path: bytes, node: Node, tools: set[bytes]) -> bool:
    return (
        node.kind is Kind.FILE
        and node.size > 0
        and not in_tool_folder(path)
        and tools.isdisjoint(paths.parents(path))
    )


def _by_name_and_hash(
    new: Mapping[bytes, Node], old: Mapping[bytes, Node], now: datetime
) -> Iterator[Flag]:
    affixed = {path for path in new if _COPY_AFFIX.search(paths.split(path)[1].lower())}
    by_name = (
        {_without_copy_affix(p): p for p in sorted(old, key=len, reverse=True)} if affixed else {}
    )
    by_hash = defaultdict(list)
    for path, node in old.items():
        by_hash[node.sha256].append(path)
    latest = (now + _MAX_CLOCK_SKEW).timestamp() * 1e9
    for path, node in new.items():
        identical = by_hash.get(node.sha256, []) if node.size >= _MIN_DUPLICATE_SIZE else []
        shadowed = by_name.get(_without_copy_affix(path)) if path in affixed else None
        if day := _future_day(path, now):
            yield Flag(path, "future_date", f"is named for {day}, which is in the future")
        elif node.mtime_ns > latest:
            yield Flag(path, "future_date", "has a modification time in the future")
        elif shadowed and not _differ_only_in_numbers(path, shadowed):
            name = paths.to_text(shadowed)
            yield Flag(path, "duplicate", f"shadows {name}, which the job could have changed")
        elif identical and not _in_series(path, identical[0]):
            yield Flag(path, "duplicate", f"is a copy of {paths.to_text(identical[0])}")


def _without_copy_affix(path: bytes) -> bytes:
    folder, name = paths.split(path)
    return paths.join(folder, _COPY_AFFIX.sub(b"", name.lower()))


def _in_series(path: bytes, other: bytes) -> bool:
    """Whether equal content is expected: in numbered files, or a dated one and its `latest`."""
    dated = any(pattern.search(p) for pattern in (_DATE, _MONTH) for p in (path, other))
    return dated or _differ_only_in_numbers(path, other)


def _differ_only_in_numbers(path: bytes, other: bytes) -> bool:
    return _NUMBERS.sub(b"", path) == _NUMBERS.sub(b"", other)


def _future_day(text: bytes, now: datetime) -> date | None:
    # A job may take today from its own zone or from UTC.
    today = max(now.date(), date(*now.utctimetuple()[:3]))
    for year, _, month, day in _DATE.findall(text):
        with suppress(ValueError):
            if (named := date(int(year), int(month), int(day))) > today:
                return named
    return None


def _candidates(path: bytes, node: Node, old: Mapping[bytes, Node]) -> list[bytes]:
    """The few files that this one most likely duplicates: same type, similar size, nearby."""
    if node.size < _MIN_DUPLICATE_SIZE:
        return []
    folder, name = paths.split(path)
    extension = name[name.rfind(b".") :] if b"." in name else b""
    low, high = node.size * _MIN_SIMILARITY, node.size / _MIN_SIMILARITY
    near = [p for p, other in old.items() if low <= other.size <= high and p.endswith(extension)]
    near.sort(key=lambda p: (paths.split(p)[0] != folder, abs(old[p].size - node.size)))
    return [p for p in near[:_MAX_CANDIDATES] if not _in_series(path, p)]


def _nearly_equal(one: bytes, other: bytes) -> bool:
    if b"\0" in one or b"\0" in other:
        return False
    ours, theirs = (_trigrams(text) for text in (one, other))
    return len(ours & theirs) >= _MIN_SIMILARITY * max(len(ours), len(theirs), 8)


def _trigrams(text: bytes) -> set[tuple[bytes, bytes, bytes]]:
    words = text.lower().split()
    return set(zip(words, words[1:], words[2:], strict=False))
