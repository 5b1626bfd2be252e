"""The task files and skills that ship with Midwatch. This module works on any system."""

import os
from pathlib import Path

from tzlocal import get_localzone_name

from midwatch.model.errors import Conflict

_DATA = Path(__file__).with_name("data")


def write_starter(folder: Path) -> list[Path]:
    """Write the starter task and its skill, all or none."""
    for entry in (_DATA / "starter").iterdir():
        if entry.name != "__pycache__" and os.path.lexists(taken := folder / entry.name):
            raise Conflict(f"{taken} exists already; name another folder: `midwatch init FOLDER`.")
    return write("starter", folder)


def write(sample: str, folder: Path) -> list[Path]:
    written = []
    for source in sorted((_DATA / sample).rglob("*")):
        if source.is_file() and "__pycache__" not in source.parts:
            target = folder / source.relative_to(_DATA / sample)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes().replace(b"$timezone", _local_zone().encode()))
            written.append(target)
    return written


def _local_zone() -> str:
    try:
        return get_localzone_name() or "UTC"
    except (LookupError, ValueError):  # The system's settings name no zone, or contradict.
        return "UTC"
