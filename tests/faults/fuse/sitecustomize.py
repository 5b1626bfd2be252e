"""Kills a worker at an exact point, with no hook in the product: Python loads this as it starts.

While the home has a file `fuse` that says `STEP N`, the worker dies at that step's Nth edge of a
commit, where each write transaction has two edges: just before its commit, and just after.
"""

import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.orig_argv[-1] == "worker":
    from structlog.contextvars import get_contextvars

    from midwatch.records.database import Database

    fuse, write, passed = Path(os.environ["MIDWATCH_HOME"], "fuse"), Database.write, []

    def edge():
        with suppress(FileNotFoundError, ValueError):
            step, count = fuse.read_text().split()
            if step == get_contextvars().get("step"):
                passed.append(step)
                if len(passed) >= int(count):
                    fuse.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def fused_write(self, scope):
        with write(self, scope) as tx:
            yield tx
            edge()
        edge()

    Database.write = fused_write
