"""Works out the narrowest `allow` and `write` from what a try did."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.files.tree import Change, is_folder
from midwatch.model.network.rules import parse_rule

_MAX_EXACT = 5  # More paths below one folder become a wildcard.
# A segment that a rule can hold as it is. The audit log cuts long paths, and withholds some.
_PLAIN = re.compile(r"(?!.*\.\.)(?!\.$)[A-Za-z0-9._~:@=,+!$&'()-]*")
_REQUEST = re.compile(r"(?:(?P<methods>\S+) )?(?P<origin>\w+://[^/\s]+)(?P<path>/.*)?", re.DOTALL)
_ANY = "**"


def narrowest_allow(requests: Iterable[str]) -> list[str]:
    """`requests` are as the audit log has them. One with no path stands for any path."""
    seen: dict[tuple[str, str], set[tuple[str, ...]]] = defaultdict(set)
    for request in filter(None, map(_REQUEST.fullmatch, requests)):
        seen[request["origin"], request["methods"] or ""].add(_segments(request["path"]))
    methods_of: dict[str, list[str]] = defaultdict(list)
    for (origin, methods), found in sorted(seen.items()):
        for path in _covering(found) if methods else [""]:
            methods_of[origin + path].append(methods)
    rules = ((",".join(methods), url) for url, methods in methods_of.items())
    # A rule cannot name a method that it does not know, so then it names none.
    return [r for m, url in rules for r in [*filter(_is_rule, (f"{m} {url}".lstrip(), url))][:1]]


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


def _segments(path: str | None) -> tuple[str, ...]:
    """Ends in a wildcard from the first segment that a rule cannot spell."""
    if path is None:
        return (_ANY,)
    segments = path.split("/")[1:]
    for index, segment in enumerate(segments):
        if not _PLAIN.fullmatch(segment) or (not segment and index < len(segments) - 1):
            return (*segments[:index], _ANY)
    return tuple(segments)


def _covering(found: set[tuple[str, ...]], prefix: str = "") -> Iterator[str]:
    below: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for segments in filter(None, found):
        below[segments[0]].add(segments[1:])
    if _ANY in below or len(below) > _MAX_EXACT:
        yield f"{prefix}/{_ANY}"
        return
    if () in found:
        yield prefix
    for segment, rest in sorted(below.items()):
        yield from _covering(rest, f"{prefix}/{segment}")


def _is_rule(text: str) -> bool:
    try:
        parse_rule(text)
    except Invalid:
        return False
    return True
