"""`.midwatchignore`: the paths that pushes and runs leave as they are."""

from functools import lru_cache

from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.text.escape import decode_file
from midwatch.model.units import KiB, format_size

IGNORE_FILE = b".midwatchignore"
STATE_FOLDER = b".midwatch"  # A local folder's own sync state.
MAX_SIZE = 64 * KiB


def is_reserved(path: bytes) -> bool:
    """Whether a pull of this path could overwrite sync state, on any file system."""
    return STATE_FOLDER in path.lower() and STATE_FOLDER in path.lower().split(b"/")


class Ignore:
    """Patterns as in `.gitignore`, read from the top of the workspace."""

    def __init__(self, content: bytes = b"") -> None:
        self._spec = None
        self._matches = lru_cache(1024)(self._match)
        if len(content) > MAX_SIZE:
            raise Invalid(f".midwatchignore is over {format_size(MAX_SIZE)}; shorten it.")
        if content:
            from pathspec import GitIgnoreSpec

            lines = decode_file(content, ".midwatchignore").split("\n")
            if any("\0" in line for line in lines):  # No path has one, so nothing would match.
                raise Invalid(".midwatchignore has a NUL character; save the file as UTF-8.")
            try:
                # A job may write this file, and no pattern makes RE2 take exponential time.
                self._spec = GitIgnoreSpec.from_lines(lines, backend="re2")
            except Exception as error:  # pathspec, re and re2 each raise their own types.
                raise Invalid(f".midwatchignore has a bad pattern ({error}); correct it.") from None

    def covers(self, path: bytes, *, folder: bool) -> bool:
        if is_reserved(path):
            return True
        if self._spec is None:
            return False
        # As in git, nothing below an ignored folder can be brought back.
        return any(self._matches(parent + b"/") for parent in paths.parents(path)) or self._match(
            path + b"/" * folder
        )

    def _match(self, path: bytes) -> bool:
        return self._spec is not None and self._spec.match_file(path.decode(errors="replace"))
