"""File locks that show which process is running. Unlike a pid file, a lock cannot go stale."""

import fcntl
import os
import struct
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid


def take(path: Path) -> bool:
    """Hold the lock until this process ends. The holder must not call `holder` on it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return False
    return True


def holder(path: Path) -> int | None:
    """The pid of the process that holds the lock."""
    try:
        with open(path, "rb") as file:
            reply = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except FileNotFoundError:
        return None
    kind, *_, pid = _FLOCK.unpack(reply)
    return None if kind == fcntl.F_UNLCK else int(pid)
