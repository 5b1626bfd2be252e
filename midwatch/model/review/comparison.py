"""Prepares a revision for review, and compares it with the approved one."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from midwatch.model.dependencies.declaration import declare
from midwatch.model.network.mcp import remote_servers
from midwatch.model.network.rules import parse_rule
from midwatch.model.review import dependencies
from midwatch.model.review.flags import flag, flags_in
from midwatch.model.review.permissions import permissions
from midwatch.model.review.types import Change, Flag, Permission, Source
from midwatch.model.skill import SkillFile
from midwatch.model.task import TaskSpec
from midwatch.model.text.diffs import hunks
from midwatch.model.text.hidden_chars import lines_of, read, reveal_line

_MAX_FRONT_MATTER = 8192
_MAX_DESCRIPTION = 1024
_CHARACTER_FLAGS = ("invisible", "bidirectional", "lookalike")


@dataclass(frozen=True)
class Contents:
    """All that a revision's digest covers."""

    spec: TaskSpec
    skill: Sequence[SkillFile] = ()

    @property
    def files(self) -> list[SkillFile]:
        """The skill's files, plus the prompt, the command and the settings as files to compare."""
        value = self.spec.model_dump(mode="json", exclude_defaults=True)
        command = value.pop("command")
        prompt = value.pop("prompt", "")
        settings = _yaml(value) if value else ""
        own = {
            "prompt": prompt,
            "command": command if isinstance(command, str) else _yaml(command),
            "settings": settings,
        }
        return [
            *(SkillFile(place, text.encode()) for place, text in own.items() if text),
            *(SkillFile(f"/skill/{f.path}", f.data, f.executable) for f in sorted(self.skill)),
        ]


def sources(new: Contents, old: Contents | None) -> list[Source]:
    before = {file.path: file for file in old.files} if old else {}
    shown = []
    for file in new.files:
        source, earlier = _source(file), before.pop(file.path, None)
        if old and earlier != file:
            source["change"] = "changed" if earlier else "added"
            old_lines = _source(earlier)["lines"] if earlier else []
            source["diff"] = list(hunks(old_lines, source["lines"]))
        shown.append(source)
    for source in map(_source, before.values()):
        shown.append(
            {**source, "change": "removed", "lines": [], "diff": [*hunks(source["lines"], [])]}
        )
    return shown


def granted(new: Contents, old: Contents | None) -> list[Permission]:
    now, before = _permissions(new), _permissions(old or new)
    marked: list[tuple[tuple[str, str], Change | None]] = [
        *((entry, None if entry in before else "added") for entry in now),
        *((entry, "removed") for entry in before if entry not in now),
    ]
    order = [topic for topic, _ in now + before]
    return [
        {"topic": topic, "words": reveal_line(words), "change": change}
        for (topic, words), change in sorted(marked, key=lambda mark: order.index(mark[0][0]))
    ]


def red_flags(contents: Contents) -> list[Flag]:
    spec = contents.spec
    hosts = [parse_rule(rule).host for rule in spec.allow + spec.ask]
    hosts += [server.host for server in remote_servers(spec)]
    flags = [*_wildcards(spec)]
    if declared := declare(spec, contents.skill):
        flags += dependencies.flags(declared)
    command = spec.command if isinstance(spec.command, str) else " ".join(spec.command)
    flags += flags_in("command", command, hosts, code=True)
    flags += flags_in("prompt", spec.prompt or "", hosts, code=False)
    for key, text in _texts(spec.model_dump(mode="json", exclude={"command", "prompt"})):
        # A variable can hold a script. Other keys are never run, so only characters matter.
        found = flags_in(key, text, hosts, code=True)
        runnable = key.startswith(("env.", "params."))
        flags += [{**f, "line": None} for f in found if runnable or f["kind"] in _CHARACTER_FLAGS]
    for file in sorted(contents.skill):
        place, decoded = f"/skill/{file.path}", read(file.data)
        if reveal_line(place) != place:
            flags.append(flag("invisible", place, "Has characters in its name that do not show."))
        if decoded.binary:
            flags.append(flag("binary", place, "Is not text, so it cannot be read here."))
        else:
            runs = file.executable and decoded.text.startswith("#!")
            flags += flags_in(place, decoded.text, hosts, code=runs)
    return flags


def description(contents: Contents) -> str | None:
    """The `description` in the front matter of the skill's SKILL.md."""
    text = next((read(file.data).text for file in contents.skill if file.path == "SKILL.md"), "")
    opening, _, rest = text[:_MAX_FRONT_MATTER].partition("\n")
    try:
        front_matter = yaml.load(rest.partition("\n---")[0], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    match front_matter:
        case {"description": str(value)} if opening.strip() == "---":
            return reveal_line(" ".join(value.split())[:_MAX_DESCRIPTION])
    return None


def _permissions(contents: Contents) -> list[tuple[str, str]]:
    declared = declare(contents.spec, contents.skill)
    installing = dependencies.permissions(declared) if declared else ()
    return [*(("install", words) for words in installing), *permissions(contents.spec)]


def _wildcards(spec: TaskSpec) -> Iterator[Flag]:
    for text in spec.allow:
        host = parse_rule(text).host
        if host.startswith("*") and host.count(".") < 2:
            reach = "any public host" if host == "*" else f"any host under {host[1:]}"
            yield flag("any_host", "allow", f"May send whatever it reads to {reach}.", text)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(name, key)
            yield from _texts(item, f"{key}.{name}" if key else name)


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def _source(file: SkillFile) -> Source:
    decoded = read(file.data)
    return {
        "place": reveal_line(file.path),
        "size": len(file.data),
        "executable": file.executable,
        "sha256": hashlib.sha256(file.data).hexdigest(),
        "binary": decoded.binary,
        "note": decoded.note,
        "lines": lines_of(decoded.text),
        "change": None,
        "diff": [],
    }
