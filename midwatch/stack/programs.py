"""The programs that come from conda-forge, installed once for each user."""

import fcntl
import shutil
from dataclasses import dataclass
from pathlib import Path

from midwatch.sandbox import conda
from midwatch.sandbox.conda import cache_folder as cache_folder
from midwatch.stack.progress import say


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
        conda.install([f"{self.package} =={self.version}"], self._prefix)
        self._marker.touch()


TEMPORAL = Program("temporal", "temporalio-cli", "1.7.0")
MINIO = Program("minio", "minio-server", "2025.01.20.14.49.07")
