"""Which workspace files a job read before it replaced them, for the guardrail `read_first`."""

import os
import re

from midwatch.model.units import MiB

MAX_BYTES = 16 * MiB  # Of memory, for one sandbox.

_BYTES_PER_PATH = 100
# These programs merge or build the files that they write, so their writes count as edits. Their
# reads do not count: `git status` reads every file, and the job sees none of that content.
_TOOLS = re.compile(r"git(?:-.*)?|c?hg|svn|jj|(?:.*-)?(?:as|ld(?:\.\w+)?)")
_TOOL_FILE = re.compile(rb"(?:^|/)(?:\.git|node_modules|site-packages|__pycache__)/")
_NOT_CONTENT = os.O_PATH | os.O_DIRECTORY


class ReadTracker:
    """Only a file's first read or overwrite counts, so reading back what was written does not."""

    def __init__(self) -> None:
        self._settled: dict[bytes, bool] = {}  # Whether it was read first.
        self._edited: set[bytes] = set()  # Appended to, changed in place, or written by a tool.
        self._bytes = 0

    def opened(self, path: bytes, flags: int, program: str) -> None:
        """`path` is within the workspace, and the call succeeded."""
        mode, by_tool = flags & os.O_ACCMODE, _TOOLS.fullmatch(program)
        if path in self._settled or flags & _NOT_CONTENT or (by_tool and mode == os.O_RDONLY):
            return
        if _TOOL_FILE.search(path):
            return
        if path not in self._edited:
            self._bytes += len(path) + _BYTES_PER_PATH
        if self.is_full:
            return
        if flags & (os.O_TRUNC | os.O_EXCL) and not by_tool:
            self._settled[path] = False
        elif by_tool or mode == os.O_WRONLY:
            self._edited.add(path)
        else:
            self._settled[path] = True

    @property
    def is_full(self) -> bool:
        return self._bytes > MAX_BYTES

    def cleared(self) -> list[bytes]:
        """The files that were read first, or only edited."""
        read = [path for path, was_read in self._settled.items() if was_read]
        return [*read, *(self._edited - self._settled.keys())]
