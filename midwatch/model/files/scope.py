"""Which paths of a workspace a job may read and change."""

from collections.abc import Iterable
from dataclasses import dataclass

from midwatch.model.errors import Invalid
from midwatch.model.files import paths
from midwatch.model.task import TaskSpec

_PROTECTED = (b".env", b".ssh", b".aws", b".netrc")
_SAMPLE_SUFFIXES = (b".example", b".sample", b".template")


def is_protected(path: bytes) -> bool:
    """Whether this is a file of credentials, or lies in a folder of them."""
    if b"/." not in path and not path.startswith(b"."):
        return False
    # macOS folds case beyond ASCII: it treats a long s (U+017F) as an s.
    folded = path.decode(errors="replace").casefold().encode()
    return any(
        name in _PROTECTED or (name.startswith(b".env.") and not name.endswith(_SAMPLE_SUFFIXES))
        for name in folded.split(b"/")
    )


@dataclass(frozen=True)
class Roots:
    """Some files and folders, with all that is below them."""

    roots: frozenset[bytes]
    above: frozenset[bytes]  # Their ancestor folders.

    @classmethod
    def of(cls, key: str, listed: Iterable[str] | None) -> "Roots":
        roots = frozenset(
            workspace_path(key, text) for text in (["."] if listed is None else listed)
        )
        return cls(roots, frozenset(folder for root in roots for folder in paths.parents(root)))

    def contains(self, path: bytes) -> bool:
        roots = self.roots
        return b"" in roots or path in roots or not roots.isdisjoint(paths.parents(path))


class Scope:
    def __init__(self, spec: TaskSpec) -> None:
        self.read = Roots.of("read", spec.read)
        self.write = Roots.of("write", spec.write)
        self._write_as_typed = spec.write

    def sees(self, path: bytes, *, folder: bool) -> bool:
        return self.read.contains(path) or (folder and path in self.read.above)

    def may_replace_unseen(self, path: bytes) -> bool:
        """Whether `write` lists this path, so the job may replace it even without reading it."""
        return self._write_as_typed is not None and self.write.contains(path)

    def refusal(self, path: bytes) -> str | None:
        """Why the job may not create, change or delete this path, if it may not."""
        if is_protected(path):
            return "protected"
        return None if self.write.contains(path) else "not_writable"

    def folders_to_write(self) -> list[bytes]:
        """The folders that a job finds made because `write` names them. Outer ones come first."""
        roots = self.writable() or ()
        named = {root.rstrip(b"/") for root in roots if root.endswith(b"/")}
        return sorted((named | self.write.above) - {b""}) if roots else []

    def writable(self) -> list[bytes] | None:
        """The writable roots for the guest, or None for all. A folder keeps its trailing slash."""
        if self._write_as_typed is None or b"" in self.write.roots:
            return None
        return [
            workspace_path("write", text) + b"/" * text.endswith("/")
            for text in self._write_as_typed
        ]


def check_task(spec: TaskSpec) -> None:
    for root in Scope(spec).write.roots:
        if is_protected(root):
            raise Invalid(
                f"write: {paths.to_text(root)} is protected, so no job may change it; remove it "
                "from the list, and change it with `midwatch files push`."
            )


def workspace_path(key: str, text: str, *, glob: bool = False) -> bytes:
    """A path that the task's `key` names, relative to the workspace."""
    relative = "." + text.removeprefix("/workspace") if _in_workspace(text) else text
    if not text.strip() or relative.startswith(("/", "~")) or ".." in relative.split("/"):
        raise Invalid(f"{key}: {text!r} is not in the workspace; give a path such as out/.")
    if "*" in text and not glob:
        raise Invalid(f"{key}: {text!r} is a pattern; name a file or a folder, such as out/.")
    return paths.from_text(relative)


def _in_workspace(text: str) -> bool:
    return text == "/workspace" or text.startswith("/workspace/")
