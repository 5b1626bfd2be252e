"""Reads Node dependencies: a list, or package.json with its lock file."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from midwatch.model.dependencies.parts import (
    ARCHIVES,
    Part,
    Requirement,
    Skill,
    beside,
    local_folder,
    origin_of,
    strings_in,
    url_source,
    usual_origin,
)
from midwatch.model.errors import Invalid

_LISTS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
# Without `scripts`, which would run code that the installer does not have.
_KEPT = (*_LISTS, "peerDependenciesMeta", "overrides", "allowScripts")
_LOCKS = ("npm-shrinkwrap.json", "package-lock.json")
_EXACT = re.compile(r"(?:npm:.+@)?[=v]?\d+\.\d+\.\d+(?:[-+][\w.+-]+)?")
_REMOTE = re.compile(r"(?!npm:|file:)(?:[a-z+]+:|[\w.-]+/[\w.-]+(?:#|$)|git@)", re.IGNORECASE)
_LOCAL = re.compile(r"(?:file|link|workspace):|[.~]{0,2}/|\.\.?$")
_SPECIFIER = re.compile(r"((?:@[\w.-]+/)?\w[\w.-]*)(?:@(.*))?")


def read(value: str | Sequence[str], skill: Skill) -> Part | None:
    named = skill.file_or_list(value)
    if isinstance(named, list):
        return from_list(named, skill) if named else None
    if named.rpartition("/")[2] in _LOCKS or not named.endswith(".json"):
        raise Invalid(f"`{skill.key}` names {named}; name a package.json, or list the packages.")
    document = _json(skill, named)
    part = Part("package", "package.json", named)
    kept = {key: document[key] for key in _KEPT if key in document}
    part.files[part.file] = _encoded(kept)
    if lock := next((name for name in _LOCKS if beside(named, name) in skill.files), None):
        part.lock, locked = lock, _json(skill, beside(named, lock))
        part.files["package-lock.json"] = _encoded(locked)
        _add_lock_urls(part, locked, f"/skill/{beside(named, lock)}")
    if "workspaces" in document:
        raise local_folder(named, "each entry of `workspaces`")
    place = f"/skill/{named}"
    for name, version in _listed(document, named):
        part.requirements.append(_requirement(part, skill, f"{name}@{version}", version, place))
    part.requirements += (
        url_source(f"{name}@{version}", place)
        for name, version in strings_in(document.get("overrides"))
        if _REMOTE.match(version)
    )
    if (settings := beside(named, ".npmrc")) in skill.files:
        lines = [line.strip() for line in skill.text(settings).split("\n")]
        lines = ["" if line.startswith(("#", ";")) else line for line in lines]
        part.files[".npmrc"] = "\n".join([*lines, ""]).encode()
        part.requirements += (
            url_source(line, f"/skill/{settings}", number)
            for number, line in enumerate(lines, 1)
            if line.partition("=")[0].strip().endswith("registry")
        )
    return part


def from_list(entries: Sequence[str], skill: Skill) -> Part:
    part = Part("list", "list.json", None, {"list.json": _encoded(entries)})
    for entry in entries:
        if entry.startswith("-"):
            raise Invalid(f"`{skill.key}` has `{entry[:80]}`; list only packages, like cheerio@1.")
        named = None if entry.endswith(ARCHIVES) else _SPECIFIER.fullmatch(entry)
        version = (named[2] or "") if named else entry
        part.requirements.append(_requirement(part, skill, entry, version, skill.key))
    return part


def _requirement(part: Part, skill: Skill, text: str, version: str, place: str) -> Requirement:
    if _LOCAL.match(version) or (version.endswith(ARCHIVES) and "://" not in version):
        path = beside("", version.removeprefix("file:"))
        if not path.endswith(ARCHIVES) or path.startswith(("../", "/")):
            raise local_folder(part.source or f"`{place}`", version)
        part.files[path] = skill.files[skill.existing(path, part.source)]
        return Requirement(text, place)
    from_url = bool(_REMOTE.match(version))
    pinned = part.lock or from_url or _EXACT.fullmatch(version)
    return Requirement(text, place, unpinned=not pinned, from_url=from_url)


def _listed(document: dict[str, Any], path: str) -> Iterator[tuple[str, str]]:
    for key in _LISTS:
        found = document.get(key, {})
        if not isinstance(found, dict) or not all(isinstance(v, str) for v in found.values()):
            raise Invalid(f'{path}: `{key}` must map names to versions, like {{"cheerio": "1"}}.')
        yield from found.items()


def _add_lock_urls(part: Part, lock: dict[str, Any], place: str) -> None:
    """Flag the packages that do not come from the registry that most of them come from."""
    # The first format of the file has the address of a repository or an archive in `version`.
    texts = (text for key, text in strings_in(lock) if key in ("resolved", "version"))
    part.downloads["package-lock.json"] = urls = list(dict.fromkeys(filter(origin_of, texts)))
    part.lock_origin = usual_origin(url for url in urls if "/-/" in url)
    part.requirements += (url_source(u, place) for u in urls if origin_of(u) != part.lock_origin)


def _json(skill: Skill, path: str) -> dict[str, Any]:
    try:
        document = json.loads(skill.text(path).replace("\N{NO-BREAK SPACE}", " "))
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} is not valid JSON ({error}); correct it.") from None
    if not isinstance(document, dict):
        raise Invalid(f"{path} does not hold a JSON object; correct it.")
    return document


def _encoded(document: object) -> bytes:
    return json.dumps(document, sort_keys=True).encode()
