"""The status that a supervisor publishes. It is valid only while that supervisor runs."""

import json
from pathlib import Path
from typing import TypedDict

from midwatch.home import write_private
from midwatch.stack import locks


class State(TypedDict):
    api_url: str
    console_url: str
    temporal_address: str
    temporal_ui_url: str | None
    worker_url: str
    docker_host: str
    runtime: str
    image: str
    home: str
    logs: str
    data_dirs: dict[str, str | None]  # None for a service that is not the stack's own
    pids: dict[str, int | None]  # None for those too, and for a part that is restarting
    supervisor_pid: int


def claim(home: Path) -> bool:
    """Become this home's supervisor, unless it has one."""
    if not locks.take(home / "stack.lock"):
        return False
    (home / "status.json").unlink(missing_ok=True)
    return True


def supervisor_pid(home: Path) -> int | None:
    return locks.holder(home / "stack.lock")


def publish(state: State) -> None:
    write_private(Path(state["home"], "status.json"), json.dumps(state).encode())


def current(home: Path) -> State | None:
    """None if the stack is down, or still starting."""
    try:
        state: State = json.loads((home / "status.json").read_bytes())
    except FileNotFoundError:
        return None
    return state if state["supervisor_pid"] == supervisor_pid(home) else None
