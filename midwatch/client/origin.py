"""Names a task file so that `apply --prune` knows its tasks again, from any clone."""

import os
import re
import socket
import subprocess
from pathlib import Path

from midwatch.model.text.escape import visible

_SCHEME_AND_LOGIN = re.compile(r"^(?:[a-z+]+://)?(?:[^/]*@)?", re.IGNORECASE)


def source_of(path: Path) -> str:
    """`git.example.com/team/repo:jobs/midwatch.yaml`, or with no remote, `host:/whole/path`."""
    path = path.absolute().parent.resolve() / path.name
    if (root := _repository(path.parent)) and (remote := _remote(root)):
        return visible(f"{remote}:{path.relative_to(root).as_posix()}")
    return visible(f"{socket.gethostname()}:{path.as_posix()}")


def local_copy(source: str | None) -> Path | None:
    """The file with this source, if it is on this machine or in the current repository."""
    if source is None:
        return None
    path = (_repository(Path.cwd()) or Path.cwd()) / source.partition(":")[2]
    return path if os.path.isfile(path) and source_of(path) == source else None


def _repository(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


def _remote(root: Path) -> str:
    """The same text for the SSH and the HTTPS address, and never a password."""
    command = ["git", "-C", str(root), "config", "--get", "remote.origin.url"]
    try:
        url = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""
    if url.startswith(("/", ".", "file:")):  # Such a path means nothing on another machine.
        return ""
    plain = _SCHEME_AND_LOGIN.sub("", url.strip()).replace(":", "/")
    return plain.rstrip("/").removesuffix(".git")
