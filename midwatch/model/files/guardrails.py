"""Signs that a job made a new file carelessly: it copies one that exists, or is of the future."""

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

# Tools fill these folders, and folders that hold one of the signs, and rightly repeat themselves.
_TOOL_FOLDERS = frozenset(
    b".git .hg .svn .cache .npm .tox .terraform .mypy_cache .pytest_cache .ruff_cache __pycache__ "
    b"node_modules site-packages dist-packages vendor build dist target "
    b".cargo .rustup .m2 .gradle".split()
)
_TOOL_PATH = re.compile(rb"\.git/|(?:^|/)pkg/(?:mod|sumdb)/")  # Bare repositories; Go's modules.
_TOOL_SIGN = re.compile(rb"(?:^|/)(?:\.git|\.hg|pyvenv\.cfg|CACHEDIR\.TAG|[^/]+\.dist-info)$")

_COPY_MARKS = re.compile(
    rb"^copy of |(?: ?\(\d{1,3}\)|[ _.-](?:v\d{1,3}|(?:copy|new|old|final|backup|bak|updated|fixed"
    rb"|revised)(?: ?\d{1,3})?))+(?=(?:\.[^.]*)?$)"
)
_DATE = re.compile(rb"(?<![0-9A-Za-z])(20\d\d)([-_./]?)(\d\d)\2(\d\d)(?![0-9A-SU-Za-z])")
_MONTH = re.compile(rb"(?<![0-9A-Za-z])20\d\d[-_/](?:W?\d\d|Q\d)(?!\d)")
_STAMP = re.compile(rb"(?im)^\W{0,8}(?:date|created|generated|(?:last )?updated)(?![a-z])(.*)")
_NUMBERS = re.compile(rb"\d+")

_CLOCK_SLACK = timedelta(minutes=5)
_SMALLEST_COPY = 64  # Below this, files are equal by chance.
_LARGEST_TEXT = 64 * KiB
_MAX_TEXTS, _MAX_RIVALS = 100, 4
_ALIKE = 0.8


@dataclass(frozen=True)
class Flag:
    path: bytes
    reason: str  # duplicate or future_date
    why: str

    def __str__(self) -> str:
        return f"{paths.to_text(self.path)} {self.why}."


def index(listing: Iterable[tuple[bytes, Node]]) -> bytes:
    """The files that exist, for the job to look through before it makes another."""
    return "".join(
        visible(paths.to_text(path)) + "\n"
        for path, node in listing
        if node.kind is not Kind.FOLDER and not _in_tool_folder(path)
    ).encode()


def review(
    new: Mapping[bytes, Node],
    old: Mapping[bytes, Node],
    now: datetime,
    read: Callable[[list[Node]], list[bytes]],
) -> list[Flag]:
    """Flag some of `new`. `old` is what stays from before, and `now` is in the task's zone."""
    tools = _signed(new)
    if b"" in tools:
        return []
    # A workspace that is itself a repository is still where the job does its own work.
    tools |= _signed(old)
    new, old = (
        {path: node for path, node in side.items() if _is_authored(path, node, tools)}
        for side in (new, old)
    )
    flags = {flag.path: flag for flag in _by_name_and_hash(new, old, now)}
    texts = (p for p, node in new.items() if p not in flags and node.size <= _LARGEST_TEXT)
    rivals = {path: _rivals(path, new[path], old) for path in islice(texts, _MAX_TEXTS)}
    wanted = {p: new.get(p) or old[p] for path, some in rivals.items() for p in (path, *some)}
    content = dict(zip(wanted, read(list(wanted.values())), strict=True))
    for path, some in rivals.items():
        stamps = _STAMP.findall(b"\n".join(content[path].split(b"\n", 10)[:10]))
        if day := _future_day(b" ".join(stamps), now):
            flags[path] = Flag(path, "future_date", f"is dated {day}, which is in the future")
        elif twin := next((p for p in some if _nearly_equal(content[path], content[p])), None):
            flags[path] = Flag(path, "duplicate", f"has nearly the text of {paths.to_text(twin)}")
    return [flags[path] for path in sorted(flags)]


def held_back(flags: list[Flag], changes: list[Change]) -> dict[bytes, str]:
    """The paths whose change must wait, and why: new flagged files, and what became them."""
    reasons = {flag.path: flag.reason for flag in flags}
    held, traits, landed = {}, dict[tuple[str, bytes], str](), set()
    for path, before, after in changes:
        if after and not before and path in reasons:
            held[path] = reasons[path]
            traits |= dict.fromkeys(_traits(path, after), reasons[path])
        elif after:
            landed.add(after.sha256)
    for path, before, after in changes:
        if after or not before or before.kind is not Kind.FILE or before.sha256 in landed:
            continue
        if shared := [trait for trait in _traits(path, before) if trait in traits]:
            held[path] = traits[shared[-1]]
    return held


def _traits(path: bytes, node: Node) -> list[tuple[str, bytes]]:
    """A file that was renamed, and perhaps edited too, keeps at least one of these."""
    folder, name = paths.split(path)
    return [("folder", folder), ("name", name), ("content", node.sha256)]


def _signed(listing: Mapping[bytes, Node]) -> set[bytes]:
    """The folders that hold a tool's sign. A bare repository's is `HEAD` beside `objects`."""
    return {
        paths.split(path)[0]
        for path in listing
        if _TOOL_SIGN.search(path)
        or (paths.split(path)[1] == b"HEAD" and path.removesuffix(b"HEAD") + b"objects" in listing)
    }


def _in_tool_folder(path: bytes) -> bool:
    return not _TOOL_FOLDERS.isdisjoint(path.split(b"/")[:-1]) or bool(_TOOL_PATH.search(path))


def _is_authored(path: bytes, node: Node, tools: set[bytes]) -> bool:
    return (
        node.kind is Kind.FILE
        and node.size > 0
        and not _in_tool_folder(path)
        and tools.isdisjoint(paths.parents(path))
    )


def _by_name_and_hash(
    new: Mapping[bytes, Node], old: Mapping[bytes, Node], now: datetime
) -> Iterator[Flag]:
    marked = {path for path in new if _COPY_MARKS.search(paths.split(path)[1].lower())}
    by_name = {_unmarked(p): p for p in sorted(old, key=len, reverse=True)} if marked else {}
    by_hash = defaultdict(list)
    for path, node in old.items():
        by_hash[node.sha256].append(path)
    latest = (now + _CLOCK_SLACK).timestamp() * 1e9
    for path, node in new.items():
        twins = by_hash.get(node.sha256, []) if node.size >= _SMALLEST_COPY else []
        shadowed = by_name.get(_unmarked(path)) if path in marked else None
        if day := _future_day(path, now):
            yield Flag(path, "future_date", f"is named for {day}, which is in the future")
        elif node.mtime_ns > latest:
            yield Flag(path, "future_date", "has a modification time in the future")
        elif shadowed and not _numbered_alike(path, shadowed):
            name = paths.to_text(shadowed)
            yield Flag(path, "duplicate", f"shadows {name}, which the job could have changed")
        elif twins and not _in_series(path, twins[0]):
            yield Flag(path, "duplicate", f"is a copy of {paths.to_text(twins[0])}")


def _unmarked(path: bytes) -> bytes:
    folder, name = paths.split(path)
    return paths.join(folder, _COPY_MARKS.sub(b"", name.lower()))


def _in_series(path: bytes, other: bytes) -> bool:
    """Numbered files may well be alike, and so may a dated one and its `latest`."""
    dated = any(pattern.search(p) for pattern in (_DATE, _MONTH) for p in (path, other))
    return dated or _numbered_alike(path, other)


def _numbered_alike(path: bytes, other: bytes) -> bool:
    return _NUMBERS.sub(b"", path) == _NUMBERS.sub(b"", other)


def _future_day(text: bytes, now: datetime) -> date | None:
    # A job may take today from its own zone or from UTC.
    today = max(now.date(), date(*now.utctimetuple()[:3]))
    for year, _, month, day in _DATE.findall(text):
        with suppress(ValueError):
            if (named := date(int(year), int(month), int(day))) > today:
                return named
    return None


def _rivals(path: bytes, node: Node, old: Mapping[bytes, Node]) -> list[bytes]:
    """The few files that this one is most likely to repeat: of its type and size, and close by."""
    if node.size < _SMALLEST_COPY:
        return []
    folder, name = paths.split(path)
    extension = name[name.rfind(b".") :] if b"." in name else b""
    low, high = node.size * _ALIKE, node.size / _ALIKE
    near = [p for p, other in old.items() if low <= other.size <= high and p.endswith(extension)]
    near.sort(key=lambda p: (paths.split(p)[0] != folder, abs(old[p].size - node.size)))
    return [p for p in near[:_MAX_RIVALS] if not _in_series(path, p)]


def _nearly_equal(one: bytes, other: bytes) -> bool:
    if b"\0" in one or b"\0" in other:
        return False
    ours, theirs = (_phrases(text) for text in (one, other))
    return len(ours & theirs) >= _ALIKE * max(len(ours), len(theirs), 8)


def _phrases(text: bytes) -> set[tuple[bytes, bytes, bytes]]:
    words = text.lower().split()
    return set(zip(words, words[1:], words[2:], strict=False))
