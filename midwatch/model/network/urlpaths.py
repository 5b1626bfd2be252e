"""The path of a URL, as the rules read it.

Servers disagree on what `..`, `%2F`, `//` and `;` mean, and the upstream gets the path as it was
sent. So a path is read twice, as the strictest and as the most lenient server would. An `allow`
rule must hold under both readings, and a `deny` rule needs only one.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import re2

_PLAIN = re.compile(rb"(?:/[^/.%;\\][^/%;\\]*)+")
_WILDCARD = re.compile(rb"(/\*\*(?=/|$)|\*\*|\*)")
_EXPANSIONS = {b"/**": rb"(?:/.*)?", b"**": rb".*", b"*": rb"[^/]*"}
_DECODINGS = 3  # Each proxy on the way may decode once more.


class UrlPath(NamedTuple):
    strict: bytes  # Decoded once, with an encoded slash left as it is.
    lenient: bytes | None  # None if servers could resolve it in different ways.

    def __str__(self) -> str:
        return (self.strict if self.lenient is None else self.lenient or b"/").decode(
            errors="replace"
        )


def read_path(raw: bytes) -> UrlPath:
    if _PLAIN.fullmatch(raw):
        return UrlPath(raw, raw)
    strict = [unquote_to_bytes(part).replace(b"/", b"%2F") for part in raw.split(b"/")]
    for _ in range(_DECODINGS):
        raw = unquote_to_bytes(raw)
    parts = [part.partition(b";")[0] for part in raw.replace(b"\\", b"/").split(b"/")]
    # The effect of `..` is ambiguous unless both readings agree on the segments.
    disputed = b".." in parts and (parts != strict or b"" in parts[1:-1])
    if disputed or b"\0" in raw or raw != unquote_to_bytes(raw):
        return UrlPath(b"/".join(strict), None)
    kept: list[bytes] = []
    for part in parts:
        if part == b"..":
            del kept[-1:]
        elif part not in (b"", b"."):
            kept.append(part)
    return UrlPath(b"/".join(strict), b"".join(b"/" + part for part in kept))


def surely_matches(pattern: UrlPath, path: UrlPath) -> bool:
    """Whether every server would take this path to be one that the pattern names."""
    return (
        pattern.lenient is not None
        and path.lenient is not None
        and bool(_glob(pattern.strict, True).fullmatch(path.strict))
        and bool(_glob(pattern.lenient, True).fullmatch(path.lenient))
    )


def possibly_matches(pattern: UrlPath, path: UrlPath) -> bool:
    """Whether some server might match the path to the pattern. Like many, this ignores case."""
    return (
        pattern.lenient is None
        or path.lenient is None
        or bool(_glob(pattern.strict, False).fullmatch(path.strict))
        or bool(_glob(pattern.lenient, False).fullmatch(path.lenient))
    )


@lru_cache(maxsize=4096)
def _glob(pattern: bytes, case_sensitive: bool) -> Any:
    """In RE2, as Python's own engine would take polynomial time over several wildcards."""
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.dot_nl = True
    options.case_sensitive = case_sensitive
    parts = _WILDCARD.split(pattern)
    return re2.compile(b"".join(_EXPANSIONS.get(p) or re2.escape(p) for p in parts), options)
