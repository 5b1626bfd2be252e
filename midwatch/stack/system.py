"""What the stack needs from the system: a few packages, and root privileges for its dockerd."""

import os
import platform
import re
import shlex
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
_APT_RUNSC = Path("/usr/bin/runsc")
_GVISOR_KEY = "/usr/share/keyrings/gvisor-archive-keyring.gpg"
_GVISOR_PACKAGE = [
    "sudo apt-get install --yes curl gnupg",
    f"curl -fsSL https://gvisor.dev/archive.key | sudo gpg --yes --dearmor -o {_GVISOR_KEY}",
    f"echo 'deb [signed-by={_GVISOR_KEY}] https://storage.googleapis.com/gvisor/releases release "
    "main' | sudo tee /etc/apt/sources.list.d/gvisor.list",
    "sudo apt-get update",
    "sudo apt-get install --yes runsc",
]


def search_path() -> str:
    """PATH plus the sbin folders, which Debian leaves out for ordinary users."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def find(program: str) -> str | None:
    return shutil.which(program, path=search_path())


def missing_packages() -> list[str]:
    return sorted({package for program, package in PACKAGES.items() if not find(program)})


def ensure_packages() -> None:
    if missing := missing_packages():
        install(missing)


def runsc_remedy(runsc: str) -> str:
    """How to replace this runsc, which is too old, as the end of a sentence."""
    if not find("apt-get"):
        return "replace it as https://gvisor.dev/docs/user_guide/install/ describes"
    # One that was installed by hand would hide the package's.
    steps = [] if Path(runsc).resolve() == _APT_RUNSC else [shlex.join(["sudo", "rm", runsc])]
    if not _is_debian_12():
        steps += _GVISOR_PACKAGE
    elif not steps:
        steps.append("sudo apt-get remove runsc")  # `up` then installs it from backports.
    return f"replace it with `{' && '.join(steps)}`, then run `midwatch down` and `midwatch up`"


def install(packages: Iterable[str]) -> None:
    wanted = list(packages)
    names = ", ".join(wanted)
    if not find("apt-get"):
        raise Unavailable(f"Midwatch needs {names}, and this system has no apt; install by hand.")
    say(f"Installing with apt: {names}.")
    # Debian 12's own runsc is from 2022, which is too old.
    if "runsc" in wanted and _is_debian_12():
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
    policy = subprocess.run(["apt-cache", "policy"], capture_output=True, text=True, check=False)
    if source := backports_source(policy.stdout + policy.stderr):
        path = Path("/etc/apt/sources.list.d/midwatch-backports.list")
        say(f"Adding {_BACKPORTS} in {path}, for a recent runsc.")
        write_as_root(path, source)


def _is_debian_12() -> bool:
    return platform.freedesktop_os_release().get("VERSION_ID") == "12"
