"""The disk reserve: free space that jobs, uploads and logs may not take."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from midwatch.model.errors import Unavailable
from midwatch.model.units import MiB, format_size, rounded_size
from midwatch.settings import Settings

# A large write stops this far above the reserve, so that it never gets a running job stopped.
_MARGIN = 64 * MiB
_EXHAUSTED = 16 * MiB  # File systems refuse writes a little before the last block.


class DiskFull(Unavailable):
    def __init__(self) -> None:
        super().__init__(
            "The server's disk is down to its reserve, so nothing was stored; ask its operator to "
            "make room, and try again."
        )


class Allowance:
    """The disk that one upload, or one attempt's changed files, may take."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._taken = settings, 0

    def take(self, content: Iterable[bytes]) -> Iterator[bytes]:
        """The same content, until there is no room for it."""
        for data in content:
            self._taken += len(data)
            if not fits(self._settings, self._taken):
                raise DiskFull
            yield data


def fits(settings: Settings, size: int) -> bool:
    """Whether a write that has reached this size may go on."""
    return room(settings) > min(size, _MARGIN)


def exhausted(folder: Path) -> bool:
    """Whether even the reserve is gone."""
    return _free(folder) < _EXHAUSTED


def room(settings: Settings, folder: Path | None = None) -> int:
    """The free bytes above the reserve on the disk of `folder`, by default the home's."""
    return _free(folder or settings.home) - settings.disk_reserve


def shortage(settings: Settings, folder: Path | None = None) -> str | None:
    """Cause and remedy, if the disk of `folder`, by default the home's, is at its reserve."""
    folder = folder or settings.home
    if (free := _free(folder)) > settings.disk_reserve:
        return None
    return (
        f"The disk of {folder} has {rounded_size(free)} free, which is within its `disk_reserve` "
        f"of {format_size(settings.disk_reserve)}; make room, as with `midwatch files prune`."
    )


def _free(folder: Path) -> int:
    """A folder that is missing, or closed to this user, is measured at its nearest parent."""
    try:
        return shutil.disk_usage(folder).free
    except (FileNotFoundError, PermissionError):
        return _free(folder.absolute().parent)
