"""The task files and skills that ship with Midwatch. This module works on any system."""

import json
import os
from pathlib import Path

from tzlocal import get_localzone_name

from midwatch.model.agent_presets import PRESETS
from midwatch.model.errors import Conflict, Invalid
from midwatch.model.taskfile.schema import task_file_schema

_DATA = Path(__file__).with_name("data")
_SCHEMA = "midwatch.schema.json"  # The first line of a starter's task file names it.


def write_starter(folder: Path, agent: str | None = None) -> list[Path]:
    """Write the starter task and its skill, or an agent's task, all or none."""
    sample, values = "starter", {}
    if agent is not None:
        if agent not in PRESETS:
            raise Invalid(f"There is no agent {agent[:80]!r}; choose {' or '.join(PRESETS)}.")
        sample, values = "agent", {"agent": agent, "secret": PRESETS[agent].secret}
    for entry in (_DATA / sample).iterdir():
        if entry.name != "__pycache__" and os.path.lexists(taken := folder / entry.name):
            raise Conflict(f"{taken} exists already; name another folder: `midwatch init FOLDER`.")
    return [*write(sample, folder, **values), _write_schema(folder)]


def write(sample: str, folder: Path, **values: str) -> list[Path]:
    written = []
    for source in sorted((_DATA / sample).rglob("*")):
        if source.is_file() and "__pycache__" not in source.parts:
            target = folder / source.relative_to(_DATA / sample)
            target.parent.mkdir(parents=True, exist_ok=True)
            content = source.read_bytes()
            for name, value in {"timezone": _local_zone(), **values}.items():
                content = content.replace(f"${name}".encode(), value.encode())
            target.write_bytes(content)
            written.append(target)
    return written


def _write_schema(folder: Path) -> Path:
    (folder / _SCHEMA).write_text(json.dumps(task_file_schema(), indent=2) + "\n")
    return folder / _SCHEMA


def _local_zone() -> str:
    try:
        return get_localzone_name() or "UTC"
    except (LookupError, ValueError):  # The system's settings name no zone, or contradict.
        return "UTC"
