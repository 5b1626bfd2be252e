"""What the stack needs from the system: a few packages, and root privileges for its dockerd."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from midwatch.model.errors import Unavailable
from midwatch.stack.progress import say

# Each program, and the Debian or Ubuntu package that has it.
PACKAGES = {
    "dockerd": "docker.io",
    "ip": "iproute2",
    "mmdebstrap": "mmdebstrap",
    "runsc": "runsc",
    "setpriv": "util-linux",
}
_BACKPORTS = "bookworm-backports"


def search_path() -> str:
    """PATH plus the sbin folders, which Debian leaves out for ordinary users."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def find(program: str) -> str | None:
    return shutil.which(program, path=search_path())


def missing_packages() -> list[str]:
    missing = {package for program, package in PACKAGES.items() if not find(program)}
    if (runsc := find("runsc")) and not _is_recent(runsc):
        missing.add("runsc")
    return sorted(missing)


def ensure_packages() -> None:
    if missing := missing_packages():
        install(missing)
    if "runsc" in missing and "runsc" in missing_packages():
        raise Unavailable(
            "This system's runsc is too old; install a release from 2024 or later, as "
            "https://gvisor.dev/docs/user_guide/install/ describes."
        )


def install(packages: Iterable[str]) -> None:
    wanted = list(packages)
    names = ", ".join(wanted)
    if not find("apt-get"):
        raise Unavailable(f"Midwatch needs {names}, and this system has no apt; install by hand.")
    say(f"Installing with apt: {names}.")
    # Debian 12's own runsc is from 2022, and cannot connect a sandbox to a socket of the host's.
    if "runsc" in wanted and platform.freedesktop_os_release().get("VERSION_ID") == "12":
        _enable_backports()
        wanted[wanted.index("runsc")] = f"runsc/{_BACKPORTS}"
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=300"]
    # One broken source of the user's fails the update, yet need not stop the install.
    subprocess.run(as_root([*apt, "update"]), stdout=sys.stderr, check=False)
    command = as_root([*apt, "install", "--yes", "--no-install-recommends", *wanted])
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise Unavailable(f"apt could not install {names}; fix the error above and try again.")


def as_root(argv: Sequence[str], *, ask: bool = True) -> list[str]:
    if os.geteuid() == 0:
        return list(argv)
    if not find("sudo"):
        raise Unavailable(
            "Midwatch needs root privileges for packages and its own dockerd, and sudo is missing; "
            "install sudo, or run this as root."
        )
    return ["sudo", *([] if ask else ["--non-interactive"]), "--", *argv]


def write_as_root(path: Path, content: str) -> None:
    command = as_root(["install", "-D", "--mode=644", "/dev/stdin", str(path)])
    if subprocess.run(command, input=content.encode(), check=False).returncode:
        raise Unavailable(f"{path} could not be written; run this as a user who may use sudo.")


def backports_source(policy: str) -> str | None:
    """The line that adds Debian 12's backports, on the mirror in `apt-cache policy`'s output."""
    if f" {_BACKPORTS}/main " in policy:
        return None
    mirror = re.search(r"^ *-?\d+ (\S+) bookworm/main .*\n *release .*\bo=Debian\b", policy, re.M)
    if not mirror:
        raise Unavailable(
            f"apt knows no Debian mirror to take runsc from; add {_BACKPORTS} to its sources."
        )
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    return f"deb [signed-by={keys}] {mirror[1]} {_BACKPORTS} main\n"


def _enable_backports() -> None:
    subprocess.run(as_root(["apt-get", "-qq", "update"]), stdout=sys.stderr, check=False)
    if source := backports_source(_output("apt-cache", "policy")):
        path = Path("/etc/apt/sources.list.d/midwatch-backports.list")
        say(f"Adding {_BACKPORTS} in {path}, for a recent runsc.")
        write_as_root(path, source)


def _is_recent(runsc: str) -> bool:
    # Some distributions' builds report no version, so check for a flag that only recent ones have.
    return "-directfs" in _output(runsc, "flags")


def _output(*argv: str) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr
