"""The embedded Temporal server, with its UI."""

import subprocess
from pathlib import Path

from midwatch.model.runs.temporal_names import ATTRIBUTES
from midwatch.stack.part import Part, answers
from midwatch.stack.ports import LOOPBACK, port_of
from midwatch.stack.programs import TEMPORAL

_TUNING = {
    # By default the server looks for new tasks 20 times a second, which adds to every step.
    "history.transferProcessorMaxPollRPS": "1000",
    "system.enableActivityEagerExecution": "true",
    # One server needs no more, and each would be polled and forwarded from.
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    # Otherwise each workflow start and listing reads them from the database, behind its writers.
    "system.forceSearchAttributesCacheRefreshOnRead": "false",
}
_PRAGMAS = {
    "journal_mode": "wal",
    "synchronous": "full",
    # A workflow's entry in the UI's list touches dozens of indexes. With SQLite's small defaults, a
    # burst reads those pages again and again, and copies them out of the log every few workflows.
    "cache_size": "-32000",  # KiB.
    "wal_autocheckpoint": "8000",  # Pages.
    "temp_store": "memory",
}
_RETENTION = "720h"
# Whatever the user's own Temporal CLI is set up for must not redirect these commands.
_ISOLATED = ("--disable-config-env", "--disable-config-file")


def temporal_part(data: Path, log: Path, address: str, ui_url: str) -> Part:
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    # It reads the file's name as part of a URL, so a ? or # in a whole path would cut that short.
    argv: list[str | Path] = ["env", f"--chdir={data}", TEMPORAL.path()]
    argv += ["server", "start-dev", *_ISOLATED]
    argv += ["--db-filename", "temporal.db", "--log-level", "warn", "--log-format", "json"]
    argv += ["--ip", LOOPBACK, "--port", str(port_of(address)), "--ui-port", str(port_of(ui_url))]
    argv += [f"--dynamic-config-value={name}={value}" for name, value in _TUNING.items()]
    argv += [f"--sqlite-pragma={name}={value}" for name, value in _PRAGMAS.items()]
    # If added after startup, they would be unknown until the server's cache is refreshed.
    argv += [f"--search-attribute={name}=Keyword" for name in ATTRIBUTES]
    namespace_url = f"{ui_url}/api/v1/namespaces/default"
    return Part(
        "temporal",
        argv,
        log,
        ready=lambda: answers(namespace_url) and _set_retention(address),
        alive_url=namespace_url,
        env={"GOGC": "300"},  # Its heap is small, and collecting it often delays the steps.
    )


def _set_retention(address: str) -> bool:
    """Raise the namespace's retention. The server starts with one day, and has no flag for it."""
    update = ["operator", "namespace", "update", "--namespace=default", f"--retention={_RETENTION}"]
    argv = [str(TEMPORAL.path()), *update, *_ISOLATED, "--address", address]
    return subprocess.run(argv, capture_output=True, check=False).returncode == 0
