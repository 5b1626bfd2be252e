"""The presets' programs, as npm publishes them, fetched once and served from loopback."""

import json
import os
import subprocess
import tarfile

from midwatch.model.agent_presets import PRESETS
from midwatch.stack.programs import cache_folder

_PLATFORM = "linux-" + {"x86_64": "x64", "aarch64": "arm64"}[os.uname().machine]


def packages():
    """Each program and its build for this machine, as `NpmRegistry` takes them."""
    for preset in PRESETS.values():
        manifest, archive = _fetch(f"{preset.package}@{preset.version}")
        name = f"{preset.package}-{_PLATFORM}"
        wanted = manifest["optionalDependencies"][name]
        yield _fetch(wanted[4:] if wanted.startswith("npm:") else f"{name}@{wanted}")
        yield manifest, archive


def _fetch(specifier):
    folder = cache_folder() / "tests" / "npm" / specifier.replace("/", "-")
    if not (folder / "package.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            ["npm", "pack", "--silent", specifier],
            cwd=folder,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        with tarfile.open(next(folder.glob("*.tgz"))) as archive:
            manifest = archive.extractfile("package/package.json").read()
        (folder / "package.json").write_bytes(manifest)
    return json.loads((folder / "package.json").read_text()), next(
        folder.glob("*.tgz")
    ).read_bytes()
