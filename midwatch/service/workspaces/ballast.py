"""A file beside a SQLite database that only holds space, for `prune` to use on a full disk.

Prune has to record that a pack is unused before it deletes it, or a writer could still reuse its
chunks. Deleting this file makes the room for that record.
"""

import os
import shutil
from pathlib import Path

from midwatch.model.units import MiB
from midwatch.settings import Settings

SIZE = 16 * MiB


def allocate(settings: Settings) -> None:
    """Periodic: create the file, once the disk has room to spare."""
    if (path := _path(settings)) and shutil.disk_usage(path.parent).free > 3 * SIZE:
        with path.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, SIZE)


def release_if_full(settings: Settings) -> None:
    if (path := _path(settings)) and shutil.disk_usage(path.parent).free < SIZE:
        path.unlink(missing_ok=True)


def _path(settings: Settings) -> Path | None:
    _, is_sqlite, database = settings.records_url.partition("sqlite:///")
    return Path(database).with_name("ballast") if is_sqlite else None
