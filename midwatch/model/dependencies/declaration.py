"""A revision's declaration: all that its installers are given."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from midwatch.model.dependencies import node, python
from midwatch.model.dependencies.parts import ARCHIVES, Part, Skill
from midwatch.model.skill import SkillFile
from midwatch.model.task import TaskSpec

_VARIABLE = re.compile(rb"\$\{(\w+)\}")
_USUAL_FILES = {"requirements.txt": "python", "pyproject.toml": "python", "package.json": "node"}


@dataclass(frozen=True)
class Declaration:
    image: str
    parts: dict[str, Part]  # By their key under `dependencies`.
    index: str | None
    registry: str | None
    login: str | None  # The secret with which installers log in to its hosts.
    secrets: tuple[str, ...]  # That one, and those of the task that the files name.

    @property
    def key(self) -> str:
        """Revisions of one tenant with the same key share an environment."""
        parts = {
            name: [
                part.kind,
                part.file,
                {path: _hash(data) for path, data in part.files.items()} | part.decisive,
            ]
            for name, part in self.parts.items()
        }
        content = [self.image, parts, self.index, self.registry, self.login, self.secrets]
        return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()

    def files(self) -> list[SkillFile]:
        return [
            SkillFile(f"{name}/{path}", data)
            for name, part in self.parts.items()
            for path, data in part.files.items()
        ]

    def texts(self) -> Iterator[bytes]:
        return _texts(self.parts)


def declare(spec: TaskSpec, skill: Sequence[SkillFile]) -> Declaration | None:
    """None if the task declares no package. Raises Invalid if the declaration cannot be read."""
    given = spec.dependencies
    if not (given.python or given.node or given.programs):
        return None
    programs = Skill(skill, "dependencies.programs")
    read = {
        "python": python.read(given.python, Skill(skill, "dependencies.python")),
        "node": node.read(given.node, Skill(skill, "dependencies.node")),
        "programs": node.from_list(given.programs, programs) if given.programs else None,
    }
    if not (parts := {name: part for name, part in read.items() if part}):
        return None
    named = {name.decode() for text in _texts(parts) for name in _VARIABLE.findall(text)}
    secrets = named.intersection(spec.secrets) | ({given.secret} if given.secret else set())
    return Declaration(
        spec.image, parts, given.index, given.registry, given.secret, tuple(sorted(secrets))
    )


def hints(spec: TaskSpec, skill: Sequence[SkillFile]) -> list[str]:
    """For a skill with a usual file of dependencies, which the task does not declare."""
    paths = {file.path for file in skill}
    found = {key: path for path, key in reversed(_USUAL_FILES.items()) if path in paths}
    return [
        f"The skill has a {path}, which is not installed; to have it installed, add "
        f"`dependencies: {{{key}: {path}}}`."
        for key, path in found.items()
        if not getattr(spec.dependencies, key)
    ]


def _texts(parts: dict[str, Part]) -> Iterator[bytes]:
    """The texts to search for secrets and internal hosts, without comments and metadata."""
    for part in parts.values():
        narrowed = part.decisive | part.downloads
        for path, data in part.files.items():
            if path in narrowed:
                yield json.dumps(narrowed[path], default=str).encode()
            elif not path.endswith(ARCHIVES):
                yield data


def _hash(data: bytes) -> str:
    """Ignores empty lines: comments have been blanked, and a new one must not change the key."""
    return hashlib.sha256(b"\n".join(filter(None, data.split(b"\n")))).hexdigest()
