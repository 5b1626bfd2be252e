"""Registers gVisor as a dockerd runtime, and verifies that a runtime really is gVisor."""

import json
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
    return {"path": runsc, "runtimeArgs": [*_NEEDED, f"{_TRACE}{trace_file}"]}


def check(name: str, registered: dict[str, Any]) -> Path | None:
    """Refuse a runtime that is not runsc. Returns the path of its trace config, if it has one."""
    runtime = registered.get(name) or {}
    if not _is_runsc(runtime.get("path", "")):
        raise Unavailable(
            f"Jobs run only under gVisor, and dockerd has no runsc as its runtime {name}; {_REMEDY}"
        )
    arguments: list[str] = runtime.get("runtimeArgs") or []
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


def _is_runsc(path: str) -> bool:
    if not shutil.which(path):
        # A worker in a container cannot see dockerd's programs. `check_kernel` still applies.
        return Path(path).name.startswith("runsc")
    answer = subprocess.run([path, "--version"], capture_output=True, timeout=30)
    return answer.stdout.startswith(b"runsc version")
