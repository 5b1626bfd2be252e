"""Runs once during the image build, and does the setup that would otherwise slow every start."""

import compileall
import os
import platform
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent import trust

_LOCALE = "/usr/lib/locale/C.utf8"


def main() -> None:
    if sys.version_info[:2] < (3, 11) or not shutil.which("bash"):
        sys.exit("the image needs bash, and Python 3.11 or later as /usr/bin/python3")
    _add_account("/etc/passwd", f"x:{layout.JOB_ID}:{layout.JOB_ID}::{layout.HOME}:/bin/bash")
    _add_account("/etc/group", f"x:{layout.JOB_ID}:")
    for folder in (layout.SKILL, layout.NOTES, layout.GATES, layout.SOCKETS, "/etc/ssl/certs"):
        os.makedirs(folder, exist_ok=True)
    os.chmod(layout.PRIVATE, 0o700)
    shutil.rmtree(layout.WORKSPACE, ignore_errors=True)
    for folder in (layout.WORKSPACE, layout.HOME):
        os.makedirs(folder, exist_ok=True)
        os.chown(folder, layout.JOB_ID, layout.JOB_ID)
    Path(layout.TMP_MARKER).touch()
    # AI agents often run `bash -lc`, and a login shell resets PATH.
    os.makedirs("/etc/profile.d", exist_ok=True)
    Path("/etc/profile.d/midwatch.sh").write_text(f"PATH={layout.GATES}:$HOME/.local/bin:$PATH\n")
    Path(layout.PLATFORM_FILE).write_text(_platform())
    _archive_locale()
    trust.prepare()
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(sys.path[0], quiet=1, invalidation_mode=unchecked)
    write = f"import sys; sys.path.insert(0, {sys.path[0]!r}); "
    write += "from midwatch.sandbox_image.agent.bundle import write; write()"
    subprocess.run([sys.executable, "-I", "-S", "-c", write], check=True)


def _platform() -> str:
    """Installed packages work in any image for which this is the same."""
    names = [os.uname().machine, " ".join(platform.libc_ver())]
    if python := shutil.which("python3"):
        names.append(f"{_version(python).rpartition('.')[0]} at {python}")
    if node := shutil.which("node"):
        names.append(f"Node {_version(node).partition('.')[0]}")
    return ", ".join(names)


def _version(program: str) -> str:
    return subprocess.run([program, "--version"], capture_output=True, text=True).stdout


def _archive_locale() -> None:
    """Archive the locale in one file. Loading its twelve files takes 6 ms under gVisor."""
    if shutil.which("localedef") and os.path.isdir(_LOCALE):
        subprocess.run(["localedef", "--add-to-archive", _LOCALE], check=False)


def _add_account(table: str, rest: str) -> None:
    """Add the job's user or group to `table`, replacing any entry with the same name or id."""
    rows = [row.split(":") for row in Path(table).read_text().splitlines() if row.count(":") > 2]
    kept = [":".join(r) for r in rows if r[0] != layout.JOB_USER and r[2] != str(layout.JOB_ID)]
    Path(table).write_text("\n".join([*kept, f"{layout.JOB_USER}:{rest}", ""]))
