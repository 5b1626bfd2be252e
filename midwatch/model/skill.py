"""A skill is a small folder of code, kept whole so that a person can read all of it."""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.units import MiB, format_size

MAX_SKILL_FILES = 2000
MAX_SKILL_BYTES = 32 * MiB

_FORMAT = 1


@dataclass(frozen=True, order=True)
class SkillFile:
    path: str
    data: bytes
    executable: bool = False


def check_skill_size(files: int, size: int) -> None:
    if files > MAX_SKILL_FILES or size > MAX_SKILL_BYTES:
        raise OverLimit(
            f"A skill holds at most {MAX_SKILL_FILES} files and {format_size(MAX_SKILL_BYTES)}; "
            "move data to a workspace, or list it in the skill's .midwatchignore."
        )


def check_skill(files: Sequence[SkillFile]) -> None:
    check_skill_size(len(files), sum(len(file.data) for file in files))
    for file in files:
        parts = file.path.encode(errors="replace").split(b"/")
        invalid = any(
            part in (b"", b".", b"..") or b"\0" in part or len(part) > 255 for part in parts
        )
        if invalid or len(file.path) > 1024 or b"/".join(parts).decode() != file.path:
            raise Invalid(
                f"{file.path[:200]!r} is not a plain UTF-8 path within the skill; rename it."
            )
    # With a duplicate path, the reviewer could see one file and the sandbox get the other.
    seen = set(folders_of(files))
    for file in files:
        if file.path in seen:
            raise Invalid(f"{file.path!r} is in the skill twice; keep one.")
        seen.add(file.path)


def folders_of(files: Sequence[SkillFile]) -> list[str]:
    return sorted(
        {str(parent) for file in files for parent in PurePosixPath(file.path).parents} - {"."}
    )


def skill_digest(files: Sequence[SkillFile]) -> str:
    listing = [(f.path, f.executable, hashlib.sha256(f.data).hexdigest()) for f in sorted(files)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def pack(files: Sequence[SkillFile]) -> bytes:
    listing = [(f.path, b64encode(f.data).decode(), f.executable) for f in sorted(files)]
    return json.dumps({"format": _FORMAT, "files": listing}).encode()


def unpack(archive: bytes) -> list[SkillFile]:
    listing = json.loads(archive)["files"]
    return [SkillFile(path, b64decode(data), executable) for path, data, executable in listing]
