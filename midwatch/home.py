"""Where an installation, or a client's login, keeps its files."""

import os
from pathlib import Path


def default_home() -> Path:
    if chosen := os.environ.get("MIDWATCH_HOME"):
        return Path(chosen).expanduser().absolute()
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data) / "midwatch"


def write_private(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read. The write is atomic, even on power loss."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temp = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with open(temp, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temp.replace(path)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
