"""Reads a task file, and the skill folders that it names, from this machine."""

import os
import stat
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from midwatch.model.errors import Invalid, MidwatchError
from midwatch.model.skill import SkillFile, check_skill, check_skill_size
from midwatch.model.taskfile.parse import parse_task_file
from midwatch.model.taskfile.yaml_text import MAX_FILE_SIZE
from midwatch.model.text.escape import decode_file
from midwatch.model.units import format_size

# These files would change the digest, and so require a new approval, with no change to the code.
_ALWAYS_IGNORED = (".git", "__pycache__/", ".DS_Store", "Thumbs.db", ".*.sw?", "*~")


def read_task_file(path: Path) -> dict[str, Any]:
    """The tasks as the API takes them."""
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
    uploads = {}
    for name, entry in parse_task_file(decode_file(content, str(path)), str(path)).items():
        try:
            folder = None if entry.skill is None else path.parent / Path(entry.skill).expanduser()
            skill = folder and read_skill(folder)
        except MidwatchError as error:
            raise type(error)(f"{path}, line {entry.line}: {error}") from None
        uploads[name] = {"spec": entry.spec.model_dump(mode="json"), "skill": skill}
    return uploads


def read_skill(folder: Path) -> list[dict[str, Any]]:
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
