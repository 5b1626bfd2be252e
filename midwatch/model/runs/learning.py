"""Works out the narrowest `allow` and `write` from what a try did."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.files.tree import Change, is_folder
from midwatch.model.llm.unmetered import may_be_advised, opens_unmetered
from midwatch.model.network.rules import parse_rule

_MAX_EXACT = 5  # More paths below one folder become a wildcard.
# A segment that a rule can hold as it is. The audit log cuts long paths, and withholds some.
_PLAIN = re.compile(r"(?!.*\.\.)(?!\.$)[A-Za-z0-9._~:@=,+!$&'()-]*")
_REQUEST = re.compile(r"(?:(?P<methods>\S+) )?(?P<origin>\w+://[^/\s]+)(?P<path>/.*)?", re.DOTALL)
_ANY = "**"


def narrowest_allow(requests: Iterable[str]) -> list[str]:
    """`requests` are as the audit log has them. One with no path stands for any path."""
    methods_of: dict[str, list[str]] = defaultdict(list)
    for methods, url in _needed(requests):
        if may_be_advised(_line(methods, url)):
            methods_of[url].append(methods)
    return [_line(",".join(methods), url) for url, methods in methods_of.items()]


def left_out(requests: Iterable[str]) -> list[str]:
    """What `narrowest_allow` does not cover, because that would open an unmetered route."""
    lines = (_line(methods, url) for methods, url in _needed(requests))
    return [line for line in lines if _is_rule(line) and opens_unmetered(parse_rule(line))]


def narrowest_write(changes: Iterable[Change]) -> list[str]:
    """Folders rather than files, since a job often renames a temporary file over its result."""
    changed = list(changes)
    explained = {paths.split(change.path)[0] for change in changed}
    roots: dict[bytes, bool] = {}  # Whether each is a folder.
    for path, before, after in changed:
        parent = paths.split(path)[0]
        if is_folder(after) and (before is None or is_folder(before)):
            if path not in explained:  # It is new and empty, or it held a temporary file.
                roots[path] = True
        elif parent or after is None:
            roots[parent] = True
        else:
            roots[path] = False
    if b"" in roots:
        return ["."]
    outermost = (path for path in sorted(roots) if roots.keys().isdisjoint(paths.parents(path)))
    return [paths.to_text(path) + "/" * roots[path] for path in outermost]


def _needed(requests: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Methods and URL patterns that cover these requests."""
    seen: dict[tuple[str, str], set[tuple[str, ...]]] = defaultdict(set)
    for request in filter(None, map(_REQUEST.fullmatch, requests)):
        seen[request["origin"], request["methods"] or ""].add(_segments(request["path"]))
    for (origin, methods), found in sorted(seen.items()):
        for url in _covering(found, methods, origin) if methods else [origin]:
            yield methods, url


def _line(methods: str, url: str) -> str:
    """A rule cannot name a method that it does not know, so then it names none."""
    return line if methods and _is_rule(line := f"{methods} {url}") else url


def _segments(path: str | None) -> tuple[str, ...]:
    """Ends in a wildcard from the first segment that a rule cannot spell."""
    if path is None:
        return (_ANY,)
    segments = path.split("/")[1:]
    for index, segment in enumerate(segments):
        if not _PLAIN.fullmatch(segment) or (not segment and index < len(segments) - 1):
            return (*segments[:index], _ANY)
    return tuple(segments)


def _covering(found: set[tuple[str, ...]], methods: str, url: str) -> Iterator[str]:
    """Paths stay exact where a wildcard would open an unmetered route."""
    below: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for segments in filter(None, found):
        below[segments[0]].add(segments[1:])
    is_wide = _ANY in below or len(below) > _MAX_EXACT
    if is_wide and may_be_advised(_line(methods, f"{url}/{_ANY}")):
        yield f"{url}/{_ANY}"
        return
    if () in found:
        yield url
    if is_wide and _ANY not in below and may_be_advised(_line(methods, f"{url}/*")):
        below = {"*": set().union(*below.values())}
    for segment, rest in sorted(below.items()):
        if segment == _ANY:
            yield f"{url}/{_ANY}"
        else:
            yield from _covering(rest, methods, f"{url}/{segment}")


def _is_rule(text: str) -> bool:
    try:
        parse_rule(text)
    except Invalid:
        return False
    return True
