"""Registers gVisor as a dockerd runtime, and verifies that a runtime really is gVisor."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from midwatch.model.errors import Unavailable

_NEEDED = ["--network=none", "--host-uds=open"]
_TRACE = "--pod-init-config="
NO_TRACE: dict[str, object] = {"trace_session": {"name": "Default"}}
_REMEDY = (
    "install it with `sudo apt-get install runsc` (on Debian 12, from bookworm-backports) and "
    "run `midwatch up`, or register it as docs/sandbox.md says."
)


def registration(runsc: str, trace_file: Path) -> dict[str, object]:
    """An entry for `runtimes` in daemon.json. The worker must be able to write `trace_file`."""
    if not trace_file.exists():
        trace_file.write_text(json.dumps(NO_TRACE))
    # dockerd joins the arguments into a shell script, and does not quote them.
    return {"path": runsc, "runtimeArgs": [*_NEEDED, shlex.quote(f"{_TRACE}{trace_file}")]}


def check(name: str, registered: dict[str, Any]) -> Path | None:
    """Refuse a runtime that is not runsc. Returns the path of its trace config, if it has one."""
    runtime = registered.get(name) or {}
    if not _is_runsc(runtime.get("path", "")):
        raise Unavailable(
            f"Jobs run only under gVisor, and dockerd has no runsc as its runtime {name}; {_REMEDY}"
        )
    try:
        arguments = shlex.split(" ".join(runtime.get("runtimeArgs") or []))
    except ValueError:
        raise Unavailable(
            f"dockerd's runtime {name} has an unclosed quote in its runtimeArgs, which a shell "
            "reads; quote that argument in daemon.json and restart dockerd."
        ) from None
    if missing := [argument for argument in _NEEDED if argument not in arguments]:
        raise Unavailable(
            f"dockerd's runtime {name} lacks {' and '.join(missing)}; add that to its runtimeArgs "
            "in daemon.json and restart dockerd."
        )
    return next((Path(a.removeprefix(_TRACE)) for a in arguments if a.startswith(_TRACE)), None)


def check_kernel(kernel: str) -> None:
    """Check the kernel that a new guest reports. No job has run yet, so the report is trusted."""
    if "gvisor" not in kernel.lower() and "Sun Jan 10 15:06:54 PST 2016" not in kernel:
        raise Unavailable(f"Jobs run only under gVisor, and dockerd did not use runsc; {_REMEDY}")


def version(path: str) -> str | None:
    """The version that this program reports, or None if it is missing or is not runsc."""
    if not shutil.which(path):
        return None
    answer = subprocess.run([path, "--version"], capture_output=True, timeout=30)
    found = re.match(rb"runsc version *(.*)", answer.stdout)
    return found[1].decode(errors="replace") if found else None


def _is_runsc(path: str) -> bool:
    if not shutil.which(path):
        # A worker in a container cannot see dockerd's programs. `check_kernel` still applies.
        return Path(path).name.startswith("runsc")
    return version(path) is not None
