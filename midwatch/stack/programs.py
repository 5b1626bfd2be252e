"""The programs that come from conda-forge, installed once for each user."""

import asyncio
import fcntl
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from midwatch.model.errors import Unavailable
from midwatch.stack.progress import say


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "midwatch"


@dataclass(frozen=True)
class Program:
    command: str
    package: str
    version: str

    @property
    def installed(self) -> bool:
        return self._marker.exists()

    def path(self) -> Path:
        """Where the program is. The first call installs it."""
        if not self.installed:
            self._prefix.parent.mkdir(parents=True, exist_ok=True)
            with open(self._prefix.parent / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not self.installed:
                    self._install()
        return self._prefix / "bin" / self.command

    @property
    def _prefix(self) -> Path:
        return cache_folder() / "programs" / f"{self.package}-{self.version}"

    @property
    def _marker(self) -> Path:
        return self._prefix / ".installed"

    def _install(self) -> None:
        say(f"Installing {self.package} {self.version} from conda-forge into {self._prefix}.")
        shutil.rmtree(self._prefix, ignore_errors=True)
        try:
            asyncio.run(self._fetch())
        except Exception as error:  # rattler's errors share no base class.
            cause = " ".join(str(error).split())
            raise Unavailable(
                f"{self.package} could not be installed from conda-forge ({cause}); "
                "check the network and try again."
            ) from error
        self._marker.touch()

    async def _fetch(self) -> None:
        import rattler  # Large, and needed only once.

        downloads = cache_folder() / "downloads"
        records = await rattler.solve(
            [os.environ.get("MIDWATCH_CONDA_CHANNEL") or "conda-forge"],
            [f"{self.package} =={self.version}"],
            gateway=rattler.Gateway(cache_dir=downloads),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, self._prefix, cache_dir=downloads, show_progress=False)


TEMPORAL = Program("temporal", "temporalio-cli", "1.7.0")
MINIO = Program("minio", "minio-server", "2025.01.20.14.49.07")
