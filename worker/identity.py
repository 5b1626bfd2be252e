"""A host's persistent id, which names its task queue and labels its containers."""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from midwatch.home import write_private
from midwatch.model.errors import Conflict


@contextmanager
def claimed_host_id(home: Path) -> Iterator[str]:
    """Two workers with one id would remove each other's sandboxes as orphans."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(home / "host.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"Another worker uses the home {home}; give this one a MIDWATCH_HOME of its own."
            ) from None
        path = home / "host.id"
        if not path.exists():
            write_private(path, secrets.token_hex(6).encode())
        yield path.read_text().strip()
