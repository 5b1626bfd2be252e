"""Red flags: what in a revision deserves a closer look. Ordinary code raises none."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import re2

from midwatch.model.network.hostnames import host_matches
from midwatch.model.review import patterns
from midwatch.model.review.types import Flag
from midwatch.model.text.hidden_chars import UNUSUAL, is_invisible, reveal_line

_MAX_PER_KIND = 20  # In one file. The rest are counted.
_MAX_MATCHES = 5000
_EXCERPT = 160


class Hit(NamedTuple):
    offset: int
    kind: str
    message: str


def flags_in(place: str, text: str, hosts: Sequence[str], *, code: bool = False) -> list[Flag]:
    """`hosts` are the patterns that the task may reach. `code` treats any file type as code."""
    data = text.encode(errors="replace")
    prose = not code and bool(patterns.PROSE.search(place))
    code = code or not (prose or patterns.DATA.search(place))
    hits = [*_matches(patterns.IN_ANY_TEXT, data), *_hidden_characters(text), *_lookalikes(data)]
    if code or prose:
        hits += [*_blobs(data), *_unlisted_hosts(data, hosts, prose=prose)]
    if code:
        hits += [*_matches(patterns.IN_CODE, _uncommented(data)), *_indirect_code(data)]
    return _to_flags(place, data, sorted(hits))


@cache
def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # Byte by byte, which keeps the automata small.
    return re2.compile(b"(?m)" + pattern.encode(), options)


def _matches(rules: Sequence[tuple[str, str, str]], data: bytes) -> Iterator[Hit]:
    for kind, message, pattern in rules:
        for match in islice(_compiled(pattern).finditer(data), _MAX_MATCHES):
            yield Hit(match.end() - len(match[0].lstrip()), kind, message)


def _uncommented(data: bytes) -> bytes:
    """Blank out each comment, keeping all offsets."""
    return bytes(_compiled(patterns.COMMENT).sub(lambda m: m[1] or b"\n" * len(m[0]), data))


def _hidden_characters(text: str) -> Iterator[Hit]:
    offset = 0
    for line in text.split("\n") if UNUSUAL.search(text) else ():
        if not patterns.BIDI_CONTROLS.isdisjoint(line):
            yield Hit(offset, "bidirectional", "Changes the order in which text is drawn.")
        elif any(_is_suspicious(line, match.start()) for match in UNUSUAL.finditer(line)):
            yield Hit(offset, "invisible", "Has characters that an editor does not show.")
        offset += len(line.encode(errors="replace")) + 1


def _is_suspicious(line: str, at: int) -> bool:
    """Whether this character is invisible, and not one that ordinary text has."""
    char = line[at]
    if char == "\f" or unicodedata.category(char) in ("Zs", "Cs") or line[at : at + 2] == "\r":
        return False
    if char in "\u200c\u200d\ufe0f":  # Emoji and several scripts are joined by these.
        before = line[at - 1] if at else ""
        return line[at : at + 2] != "\ufe0f\u20e3" and (
            before.isascii() or before in "\u200c\u200d"
        )
    return is_invisible(line, at)


def _lookalikes(data: bytes) -> Iterator[Hit]:
    for match in islice(_compiled(patterns.MIXED_WORD).finditer(data), _MAX_MATCHES):
        yield Hit(match.end() - 1, "lookalike", "Has a letter that only looks like a Latin one.")


def _blobs(data: bytes) -> Iterator[Hit]:
    for match in _compiled(patterns.BLOB).finditer(data):
        blob, before = match[0], data[max(0, match.start() - 40) : match.start()]
        labelled = b"BEGIN CERTIFICATE" in before or b"data:image/" in before
        hashes = all(len(part) in (64, 128) for part in re.findall(rb"\w{56,}", blob))
        hashes = hashes and not re.search(rb"[G-Zg-z]", blob)
        if (
            len(blob) >= patterns.MIN_BLOB_LENGTH
            and len(set(blob)) > 10
            and not labelled
            and not hashes
        ):
            yield Hit(match.start(), "encoded", "Holds encoded data, which could be code.")


def _indirect_code(data: bytes) -> Iterator[Hit]:
    coding = _compiled(patterns.CODING).search(data)
    if coding and not patterns.PLAIN_CODING.fullmatch(coding[1]):
        yield Hit(coding.start(1), "hidden", "Tells Python to read this file as other text.")
    # Decoding is ordinary, unless the result goes into a variable that is then executed.
    decoded_names = {
        m[1] for m in _compiled(rf"(\w+) *= *[^\n]*(?:{patterns.DECODES})").finditer(data)
    }
    for match in _compiled(rf"{patterns.RUNS} *(?:compile\()?(\w+)").finditer(data):
        if match[1] in decoded_names:
            yield Hit(match.start(1), "obfuscated", "Decodes text and runs it as code.")


def _unlisted_hosts(data: bytes, hosts: Sequence[str], *, prose: bool) -> Iterator[Hit]:
    seen = set()
    for match in _compiled(patterns.ADDRESS).finditer(data if prose else _uncommented(data)):
        host = (match[1] or match[2] or match[3]).decode().lower().strip(".")
        if host in seen or "." not in host or patterns.NEVER_CALLED.fullmatch(host):
            continue
        # A link in a document is for people, unless the document tells an agent to use it.
        lead = data[max(0, match.start() - _EXCERPT) : match.start()].rpartition(b"\n")[2]
        if patterns.REFERENCE.search(lead) or (
            prose and not patterns.INSTRUCTION.search(lead + match[0][:5])
        ):
            continue
        seen.add(host)
        if not any(host_matches(pattern, host) for pattern in hosts):
            message = f"Names {host[:253]}, which is not in `allow`."
            yield Hit(match.start(), "unlisted_host", message)


def _to_flags(place: str, data: bytes, hits: list[Hit]) -> list[Flag]:
    ends = [match.start() for match in re.finditer(b"\n", data)] if hits else []
    by_kind: dict[str, dict[tuple[int, str], int]] = {}
    for offset, kind, message in hits:
        by_kind.setdefault(kind, {}).setdefault((bisect_left(ends, offset), message), offset)
    flags: list[Flag] = []
    for kind, found in by_kind.items():
        for count, ((index, message), offset) in enumerate(islice(found.items(), _MAX_PER_KIND), 1):
            start = max(ends[index - 1] + 1 if index else 0, offset - _EXCERPT // 2)
            rest = data[start : start + _EXCERPT].partition(b"\n")[0].decode(errors="ignore")
            if count == _MAX_PER_KIND < len(found):
                message += f" So do at least {len(found) - count} later lines."
            flags.append(flag(kind, place, message, rest.strip(" \t"), index + 1))
    return sorted(flags, key=lambda flag: flag["line"] or 0)


def flag(kind: str, place: str, message: str, excerpt: str = "", line: int | None = None) -> Flag:
    return {
        "kind": kind,
        "place": reveal_line(place),
        "line": line,
        "message": message,
        "excerpt": reveal_line(excerpt),
    }
