"""Reads Python dependencies: a list, a requirements file, pyproject.toml or a PEP 723 script."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import webencodings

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
from midwatch.model.text.escape import NotUtf8

_COMMENT = re.compile(r"(?:^|\s)#.*")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])\s*=?\s*(.*)")
_CONSTRAINTS = ("-c", "--constraint")
_INCLUDES = ("-r", "--requirement", *_CONSTRAINTS)
_INDEXES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_PROJECT_KEYS = ("name", "requires-python", "dependencies", "optional-dependencies")
# The keys of [tool.uv] that are read one by one, or name no source. The rest are searched for URLs.
_KNOWN_UV_KEYS = ("sources", "index", "index-url", "extra-index-url", "publish-url")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
_PINNED = re.compile(r"[\w.-]+\s*(?:\[[^\]]*\]\s*)?\(?\s*===?\s*[^\s*,;)]+(?:[\s,;)]|$)")
_URL = re.compile(r"\b(?!file:)[a-z]{2,10}(?:\+[a-z]+)?://", re.IGNORECASE)
_LOCAL = re.compile(r"(?:[\w.-]+(?:\[[^\]]*\])?\s*@\s*)?(?:file:(?://)?)?([^\s;\[]*)")
_BYTE_ORDER_MARK = "\ufeff"  # Concatenating two files leaves one in the middle.


def read(value: str | Sequence[str], skill: Skill) -> Part | None:
    named = skill.file_or_list(value)
    if isinstance(named, list):
        return _from_list(named, skill) if named else None
    if named.endswith(".toml"):
        return _from_project(named, skill)
    if named.endswith(".lock"):
        raise Invalid(f"`{skill.key}` names a lock file; name the pyproject.toml beside it.")
    if named.endswith(".py") or skill.files[named].startswith(b"#!"):
        return _from_script(named, skill)
    part = Part("requirements", named, named)
    _RequirementsReader(part, skill).read(named)
    return part


def _from_list(entries: list[str], skill: Skill) -> Part:
    for entry in entries:
        if entry[0] in "<>=!~":
            raise Invalid(
                f"`{skill.key}` has `{entry[:80]}`, since a comma ends an item of a list; put the "
                'whole requirement in quotes, like "pandas>=2,<3".'
            )
    part = Part("requirements", ".requirements.txt", None)
    _RequirementsReader(part, skill).read(part.file, "\n".join(entries))
    return part


class _RequirementsReader:
    """Adds a file, and those that it includes, to a part."""

    def __init__(self, part: Part, skill: Skill) -> None:
        self._part, self._skill = part, skill
        self._pinned: set[str] = set()

    def read(self, first: str, listed: str | None = None) -> None:
        """`listed` is the text of `first` if the packages are a list in the task."""
        pending, packages = [(first, False)], []
        for path, constrains in pending:
            if path in self._part.files:
                continue
            in_task = listed is not None and path == first
            text = listed if listed and in_task else _lenient_text(self._skill.files[path])
            place = self._skill.key if in_task else f"/skill/{path}"
            lines = {}
            for number, line in _logical_lines(text):
                where = f"`{place}`" if in_task else f"{path}, line {number}"
                found = Requirement(line, place, None if in_task else number)
                if "\ufffd" in line:
                    raise Invalid(f"{where}: {NotUtf8.REMEDY}")
                option = _OPTION.fullmatch(line)
                if option and option[1] not in ("-e", "--editable"):
                    line, included = self._option(found, option[1], option[2], path)
                    as_constraints = constrains or option[1] in _CONSTRAINTS
                    pending += [(name, as_constraints) for name in included]
                else:
                    line = option[2] if option else line
                    self._add_package(line, path, where)
                    packages += [] if constrains else [(found, line)]
                lines[number] = line
            # Each line keeps its number, which the installer's errors give.
            numbers = range(1, max(lines, default=0) + 1)
            self._part.files[path] = "".join(f"{lines.get(n, '')}\n" for n in numbers).encode()
        for found, line in packages:
            self._part.requirements.append(_requirement(line, found, self._pinned))

    def _option(
        self, found: Requirement, name: str, value: str, path: str
    ) -> tuple[str, list[str]]:
        """The line as the installer gets it, and the files that it includes."""
        part, value = self._part, value.strip("'\"")
        part.own_index |= name in ("-i", "--index-url", "--no-index")
        if _URL.search(value):
            part.requirements.append(url_source(found.text, found.place, found.line))
            return found.text, []
        if name not in _INCLUDES + _INDEXES:
            return found.text, []
        line = f"{name} " + value.replace("\\", "/")
        if name in _INCLUDES:
            return line, [self._skill.existing(value, path)]
        folder = f"{beside(path, value)}/".removeprefix("./")
        for file, data in self._skill.files.items():
            if file.startswith(folder) and file.endswith(ARCHIVES):
                part.files[file] = data
        return line, []

    def _add_package(self, line: str, path: str, where: str) -> None:
        if _PINNED.match(line):
            self._pinned.add(_name(line))
        _add_local(self._part, self._skill, line, path, where)


def _lenient_text(data: bytes) -> str:
    """Tolerates undecodable bytes, since a comment may be in any code page."""
    text: str = webencodings.decode(data, "utf-8", errors="replace")[0]
    return text.replace(_BYTE_ORDER_MARK, "").removesuffix("\x1a")


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line's first number and its words, with no comment and with continuations joined."""
    words, first = list[str](), 0
    for number, raw in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        line = _COMMENT.sub("", raw).strip()
        first = first if words else number
        words += line.removesuffix("\\").split()
        if words and not line.endswith("\\"):
            yield first, " ".join(words)
            words = []


def _add_local(part: Part, skill: Skill, requirement: str, file: str, where: str) -> None:
    """If the requirement is a path, give the installer that archive."""
    match = _LOCAL.match(requirement)
    path = match[1] if match and not _URL.search(requirement) else ""
    if path.endswith(ARCHIVES):
        found = skill.existing(path, file)
        part.files[found] = skill.files[found]
    elif path.startswith(".") or "/" in path or "\\" in path:
        raise local_folder(where, path)


def _requirement(line: str, found: Requirement, pinned: Iterable[str] = ()) -> Requirement:
    text, from_url = line.partition(" --hash")[0], bool(_URL.search(line))
    fixed = from_url or _PINNED.match(line) or _name(line) in pinned or text.endswith(ARCHIVES)
    return Requirement(text, found.place, found.line, not fixed, from_url)


def _name(requirement: str) -> str:
    match = _NAME.match(requirement)
    return re.sub(r"[-_.]+", "-", match[0]).lower() if match else ""


def _from_project(path: str, skill: Skill) -> Part:
    text = _tidy(skill.text(path))
    document = _toml(text, path)
    project = _table(document, "project")
    if "dependencies" not in project:
        raise Invalid(
            f"{path} has no `dependencies` under [project]; list them there, or name a "
            "requirements file, as `poetry export` writes one."
        )
    # uv finds a project only by this name.
    part = Part("project", beside(path, "pyproject.toml"), path)
    part.files[part.file] = text.encode()
    decisive = [project.get(key) for key in _PROJECT_KEYS]
    part.decisive[part.file] = [*decisive, _table(document, "tool", "uv")]
    _add_listed(part, skill, project["dependencies"], document, beside(path, "uv.lock"))
    return part


def _from_script(path: str, skill: Skill) -> Part:
    """The installer gets only the block of metadata, so a change to the code installs nothing."""
    lines, block = _tidy(skill.text(path)).split("\n"), list[str]()
    for line in lines[lines.index("# /// script") :] if "# /// script" in lines else ():
        if not line.startswith("#"):
            break
        block.append(line)
    if "# ///" not in block:
        raise Invalid(
            f"{path} has no block from `# /// script` to `# ///`; add one with "
            "`uv add --script`, or list the packages in the task."
        )
    block = block[: len(block) - block[::-1].index("# ///")]
    document = _toml("\n".join(line[2:] for line in block[1:-1]), f"The script block of {path}")
    part = Part("script", beside(path, "script.py"), path)
    part.files[part.file] = "\n".join([*block, ""]).encode()
    part.decisive[part.file] = document
    _add_listed(part, skill, document.get("dependencies", []), document, f"{path}.lock")
    return part


def _add_listed(part: Part, skill: Skill, listed: Any, document: Any, lock: str) -> None:
    """What a project and a script have in common: a list, uv's settings, and perhaps a lock."""
    path = part.source or ""
    place, uv = f"/skill/{path}", _table(document, "tool", "uv")
    if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
        raise Invalid(f'{path}: `dependencies` must be a list of text, like ["pandas"].')
    if lock in skill.files:
        part.lock, text = lock.rpartition("/")[2], _tidy(skill.text(lock))
        _check_lock(listed, locked := _toml(text, lock), path, lock)
        part.files[lock if part.kind == "project" else f"{part.file}.lock"] = text.encode()
        _add_lock_urls(part, locked, f"/skill/{lock}")
    for entry in listed:
        _add_local(part, skill, entry, path, path)
        pinned = [_name(entry)] if part.lock else []
        part.requirements.append(_requirement(entry, Requirement(entry, place), pinned))
    for name, sources in _table(uv, "sources").items():
        for source in _tables(sources):
            if "path" in source or source.get("workspace"):
                folder = f"./{source.get('path', name)}"
                _add_local(part, skill, folder, path, path)
            elif (url := source.get("git") or source.get("url")) and not part.lock:
                part.requirements.append(url_source(f"{name} @ {url}", place))
    indexes = _tables(uv.get("index"))
    part.own_index = "index-url" in uv or any(index.get("default") for index in indexes)
    urls = [uv.get("index-url"), uv.get("extra-index-url"), *(i.get("url") for i in indexes)]
    part.extra_index = any(urls)
    others = {key: value for key, value in uv.items() if key not in _KNOWN_UV_KEYS}
    urls += [text for _, text in strings_in(others) if _URL.search(text)]
    part.requirements += [url_source(str(url), place) for url in urls if url]


def _check_lock(listed: list[str], lock: Any, path: str, lock_path: str) -> None:
    locked = {package.get("name") for package in _tables(lock.get("package"))}
    for entry in listed:
        if _name(entry) not in locked and ";" not in entry:  # A marker may rule it out.
            raise Invalid(
                f"{lock_path} lacks {_name(entry)}, which {path} lists; update it with `uv lock`."
            )


def _add_lock_urls(part: Part, lock: Any, place: str) -> None:
    """Flag the packages that do not come from the index that most of them come from."""
    from_index: list[tuple[object, str]] = []
    for package in _tables(lock.get("package")):
        name, source = package.get("name"), _table(package, "source")
        if url := source.get("git") or source.get("url"):
            part.requirements.append(url_source(f"{name} @ {url}", place))
        else:
            files = strings_in([package.get("sdist"), package.get("wheels")])
            origins = {origin_of(text) for key, text in files if key == "url"}
            from_index += [(name, origin) for origin in sorted(filter(None, origins))]
    part.lock_origin = usual = usual_origin(origin for _, origin in from_index)
    part.requirements += (url_source(f"{n} @ {o}", place) for n, o in from_index if o != usual)


def _tidy(text: str) -> str:
    """Without trailing blanks, and with spaces for the no-break ones of text from a web page."""
    lines = text.replace("\N{NO-BREAK SPACE}", " ").split("\n")
    return "\n".join(line.rstrip() for line in lines).rstrip() + "\n"


def _toml(text: str, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Invalid(f"{name} is not valid TOML ({error}); correct it.") from None


def _table(document: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _tables(value: Any) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is dict]
