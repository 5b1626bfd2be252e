"""Reads a task file, and the skill folders that it names, from this machine."""

import os
import re
import stat
from base64 import b64encode
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from midwatch.model.agent_presets import with_default_memory
from midwatch.model.dependencies import declaration
from midwatch.model.errors import Invalid
from midwatch.model.names import nearest
from midwatch.model.skill import SkillFile, check_skill, check_skill_size, folders_of, skill_digest
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.parse import SkillCheck, TaskFile, examine
from midwatch.model.taskfile.validate import digest_of
from midwatch.model.taskfile.yaml_text import MAX_FILE_SIZE, Problem
from midwatch.model.text.escape import NotUtf8, decode_file
from midwatch.model.units import format_size

_SKILL_PATH = re.compile(r"""(?<![\w./-])/skill/([\w./-]*\w)(?=$|[\s;&|)])""")
# These files would change the digest, and so require a new approval, with no change to the code.
_ALWAYS_IGNORED = (".git", "__pycache__/", ".DS_Store", "Thumbs.db", ".*.sw?", "*~")


@dataclass
class _Skills:
    """The skills of one task file, each read once."""

    base: Path
    files: dict[str, list[SkillFile]] = field(default_factory=dict)

    def open(self, folder: str | None) -> SkillCheck:
        if folder is not None and folder not in self.files:
            try:
                self.files[folder] = _skill_files(self.base / os.path.expanduser(folder))
            except (OSError, ValueError) as error:
                raise Invalid(f"the skill cannot be read ({error}); fix that.") from None
        files = [] if folder is None else self.files[folder]

        def check(spec: TaskSpec) -> list[str]:
            declaration.declare(spec, files)
            return [*_absent_files(spec, files), *declaration.hints(spec, files)]

        return check


def load_task_file(path: Path) -> TaskFile:
    """The tasks, with every error and warning about them and their skills."""
    return _load(path, _Skills(path.parent))


def read_task_file(path: Path) -> dict[str, Any]:
    """The tasks as the API takes them."""
    skills = _Skills(path.parent)
    return {
        name: {
            "spec": entry.spec.model_dump(mode="json"),
            "skill": None if entry.skill is None else _upload(skills.files[entry.skill]),
        }
        for name, entry in _load(path, skills).valid_entries().items()
    }


def digest_in(path: Path, task: str, known: Collection[str | None] = ()) -> str | None:
    """The digest that the task would get, or None if the file does not name it."""
    found = examine(_text(path), str(path), lambda _folder: lambda _spec: [])
    if task not in found.entries:
        return "invalid" if task in found.names else None
    entry, skills = found.entries[task], _Skills(path.parent)
    skills.open(entry.skill)  # Only this task's, since a skill can be large.
    skill = None if entry.skill is None else skill_digest(skills.files[entry.skill])
    fitted = digest_of(with_default_memory(entry.spec), skill)  # As on a small tier.
    return fitted if fitted in known else digest_of(entry.spec, skill)


def read_skill(folder: Path) -> list[dict[str, Any]]:
    return _upload(_skill_files(folder))


def _load(path: Path, skills: _Skills) -> TaskFile:
    try:
        text = _text(path)
    except NotUtf8 as error:
        return TaskFile(errors=[Problem(str(path), error.line, error.REMEDY)])
    return examine(text, str(path), skills.open)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        raise Invalid(
            f"There is no file {path}; name a task file, or write one with `midwatch init`."
        ) from None
    if len(content) > MAX_FILE_SIZE:
        raise Invalid(
            f"{path} is over a task file's limit of {format_size(MAX_FILE_SIZE)}; split it, or put "
            "long text in a file of the skill."
        )
    return decode_file(content, str(path))


def _absent_files(spec: TaskSpec, files: Sequence[SkillFile]) -> Iterator[str]:
    present = {*(file.path for file in files), *folders_of(files)}
    for path in dict.fromkeys(_SKILL_PATH.findall(" ".join(spec.argv))):
        if os.path.normpath(path) not in present:
            near = nearest(path, present)
            remedy = f"did you mean /skill/{near}?" if near else "check `skill` and that name."
            yield f"`command` names /skill/{path}, which the skill does not have; {remedy}"


def _skill_files(folder: Path) -> list[SkillFile]:
    if not folder.is_dir():
        raise Invalid(
            f"the skill {folder} is not a folder; give its path from the task file's folder."
        )
    ignore_file = folder / ".midwatchignore"
    lines = (
        decode_file(ignore_file.read_bytes(), str(ignore_file)).splitlines()
        if ignore_file.is_file()
        else []
    )
    files: list[SkillFile] = []
    size = 0
    for path in _walk(folder, folder, GitIgnoreSpec.from_lines([*_ALWAYS_IGNORED, *lines])):
        status = path.stat()
        size += status.st_size
        check_skill_size(len(files) + 1, size)
        executable = bool(status.st_mode & stat.S_IXUSR)
        files.append(SkillFile(path.relative_to(folder).as_posix(), path.read_bytes(), executable))
    check_skill(files)
    return files


def _upload(files: Sequence[SkillFile]) -> list[dict[str, Any]]:
    return [
        {"path": f.path, "data": b64encode(f.data).decode(), "executable": f.executable}
        for f in files
    ]


def _walk(root: Path, folder: Path, ignored: GitIgnoreSpec) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if ignored.match_file(path.relative_to(root).as_posix() + "/" * is_folder):
            continue
        if is_folder:
            yield from _walk(root, path, ignored)
        # A link in a stranger's skill must not be a way to upload this machine's files.
        elif path.is_file() and Path(os.path.realpath(path)).is_relative_to(root.resolve()):
            yield path
        else:
            raise Invalid(
                f"{path} is neither a file nor a link to one within the skill; replace it with "
                "a copy, or list it in the skill's .midwatchignore."
            )
