"""Installs packages from conda-forge, for this machine or for a sandbox image."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from midwatch.model.errors import Unavailable


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "midwatch"


def install(specs: Sequence[str], folder: Path, runs_from: str | None = None) -> None:
    """Install into `folder`. The programs work only there, or at `runs_from` if that is given."""
    try:
        asyncio.run(_install(specs, folder, runs_from))
    except Exception as error:  # rattler's errors share no base class.
        names = ", ".join(spec.split()[0] for spec in specs)
        cause = " ".join(str(error).split())
        raise Unavailable(
            f"{names} could not be installed from conda-forge ({cause}); "
            "check the network and try again."
        ) from error


async def _install(specs: Sequence[str], folder: Path, runs_from: str | None) -> None:
    import rattler  # Large, and needed only once.

    downloads = cache_folder() / "downloads"
    records = await rattler.solve(
        [os.environ.get("MIDWATCH_CONDA_CHANNEL") or "conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        folder,
        cache_dir=downloads,
        show_progress=False,
        alternative_target_prefix=runs_from,
    )
