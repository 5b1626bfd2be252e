"""A base image for a machine that reaches its package mirror, but no container registry."""

import os
import re
import shutil
import subprocess
from typing import IO

from midwatch.model.errors import Unavailable

RELEASE = "trixie"  # Debian 13.
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def write_base(archive: IO[bytes]) -> None:
    """Write a tar of the smallest Debian system that can run apt."""
    if not shutil.which("mmdebstrap") or not os.path.exists(_KEYRING):
        raise Unavailable(
            "No container registry is reachable and mmdebstrap cannot build a base image; run "
            "`sudo apt-get install mmdebstrap debian-archive-keyring`, or set MIDWATCH_BASE_IMAGE "
            "to a Debian image that Docker can get."
        )
    command = [
        *([] if os.geteuid() == 0 else ["sudo"]),
        "env",
        *(f"{name}={value}" for name, value in proxies().items()),
        "mmdebstrap",
        "--variant=apt",
        "--include=ca-certificates",
        f"--keyring={_KEYRING}",
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")),
        RELEASE,
        "-",
        *_sources(),
    ]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=archive, stderr=subprocess.PIPE, text=True
    )
    if result.returncode:
        lines = result.stderr.splitlines() or ["no message"]
        cause = next((line for line in lines if line.startswith("E: ")), lines[-1])
        raise Unavailable(
            f"mmdebstrap could not make a base image ({cause}); check that "
            "`sudo apt-get update` works on this machine."
        )


def proxies() -> dict[str, str]:
    """This machine's proxy settings, as variables so that they are not stored in an image."""
    found = {}
    for scheme in ("http", "https"):
        setting = _apt("apt-config", "dump", "--format=%v%n", f"Acquire::{scheme}::Proxy")
        if proxy := next(filter(None, setting), None) or os.environ.get(f"{scheme}_proxy"):
            found[f"{scheme}_proxy"] = proxy
    if found and "no_proxy" in os.environ:
        found["no_proxy"] = os.environ["no_proxy"]
    return found


def _sources() -> list[str]:
    """The release on this machine's Debian mirrors. If empty, mmdebstrap uses its defaults."""
    fields = "--format=$(ORIGIN)\t$(REPO_URI)\t$(RELEASE)"
    targets = (line.split("\t") for line in _apt("apt-get", "indextargets", fields))
    suites = {
        RELEASE + suite[1]: address
        for origin, address, name in targets
        if origin == "Debian"
        and address.startswith(("http://", "https://"))
        and (suite := re.fullmatch(r"[a-z]+(|-updates|-security)", name))
    }
    return [f"deb {address} {suite} main" for suite, address in sorted(suites.items())]


def _apt(*command: str) -> list[str]:
    if not shutil.which(command[0]):
        return []
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
