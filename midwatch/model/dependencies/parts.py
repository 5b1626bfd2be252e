"""What one installer is given, and how that is read from a skill."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from midwatch.model.errors import Invalid
from midwatch.model.names import nearest
from midwatch.model.skill import SkillFile
from midwatch.model.text.escape import decode_file

ARCHIVES = (".whl", ".tar.gz", ".tgz", ".zip")

_ORIGIN = re.compile(r"[a-z+]+://[^/]*", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(?:txt|in|toml|py|json|lock|ya?ml)$|^[./\\]|\\", re.IGNORECASE)


@dataclass(frozen=True)
class Requirement:
    """A package, or a line that says where packages come from."""

    text: str
    place: str  # A file as the job sees it, or a key of the task.
    line: int | None = None
    unpinned: bool = False
    from_url: bool = False
    is_package: bool = True


@dataclass
class Part:
    """The Python packages of a task, its Node packages, or its programs."""

    kind: Literal["requirements", "project", "script", "package", "list"]
    file: str  # The one of `files` that the installer is pointed at.
    source: str | None  # That file's path in the skill. None for a list in the task.
    files: dict[str, bytes] = field(default_factory=dict)
    # For a file that has more than packages in it, what decides which ones are installed.
    decisive: dict[str, object] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    lock: str | None = None  # The lock file's name.
    lock_origin: str | None = None  # Where the lock file takes most packages from.
    # For a file that also holds the packages' own metadata, the addresses that are downloaded.
    downloads: dict[str, object] = field(default_factory=dict)
    own_index: bool = False  # It names the index to use in place of the default one.
    extra_index: bool = False


class Skill:
    """A skill's files by path. `key` is the task's key that errors name."""

    def __init__(self, files: Sequence[SkillFile], key: str) -> None:
        self.files = {file.path: file.data for file in files}
        self.key = key

    def file_or_list(self, value: str | Sequence[str]) -> str | list[str]:
        """A single value is a file if it looks like one: a typo must not install a package."""
        entries = [value] if isinstance(value, str) else list(value)
        entries = [entry.strip() for entry in entries if entry.strip()]
        for entry in entries:
            if "://" in entry or entry.endswith(ARCHIVES):
                continue
            if isinstance(value, str):
                is_file = _normal(entry) in self.files or bool(_FILE_NAME.search(entry))
            else:  # In a list, `discord.py` is a package.
                is_file = entry.endswith((".txt", ".toml", "package.json"))
            if is_file and len(entries) > 1:
                raise Invalid(f"`{self.key}` lists the file {entry} among packages; give it alone.")
            if is_file:
                return self.existing(entry.removeprefix("/skill/"))
        return entries

    def existing(self, path: str, named_in: str | None = None) -> str:
        """The normal form of a file's path, which is relative to the file that names it."""
        found = beside(named_in or "", path)
        if found not in self.files:
            near = nearest(found, self.files)
            remedy = "add it, or correct the path." if self.files else "give the task a `skill`."
            raise Invalid(
                f"{named_in or f'`{self.key}`'} names {path[:200]}, which is not a file of the "
                f"skill; {f'did you mean {near}?' if near else remedy}"
            )
        return found

    def text(self, path: str) -> str:
        return decode_file(self.files[path], path)


def beside(file: str, path: str) -> str:
    return _normal(posixpath.join(posixpath.dirname(file), path.replace("\\", "/")))


def strings_in(document: object) -> Iterator[tuple[str | None, str]]:
    """Each string of a JSON or TOML document, with the nearest key above it."""
    pending: list[tuple[str | None, object]] = [(None, document)]
    for key, value in pending:
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [(key, each) for each in value]
        elif isinstance(value, str):
            yield key, value


def origin_of(url: str) -> str | None:
    return match[0] if (match := _ORIGIN.match(url)) else None


def usual_origin(urls: Iterable[str]) -> str | None:
    counts = Counter(filter(None, map(origin_of, urls)))
    return max(counts, key=counts.__getitem__, default=None)


def url_source(text: str, place: str, line: int | None = None) -> Requirement:
    """A line that says where packages come from."""
    return Requirement(text, place, line, from_url=True, is_package=False)


def local_folder(where: str, what: str) -> Invalid:
    return Invalid(
        f"{where}: {what[:200]} is a local folder, and installers get none of the skill's code; "
        "remove it and import that code from /skill, or name a wheel or an archive in the skill."
    )


def _normal(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))
