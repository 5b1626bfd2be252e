"""The host's validation of a guest's workspace listing. The guest's own checks are untrusted."""

from dataclasses import dataclass, field

from midwatch.model.files import paths
from midwatch.model.files.entry import Entry
from midwatch.model.files.ignore import Ignore
from midwatch.model.files.scope import Scope
from midwatch.model.files.tree import (
    Change,
    Node,
    invalid_reason,
    is_folder,
    same_content,
    same_content_and_metadata,
)
from midwatch.model.files.types import RejectedPath
from midwatch.model.units import KiB, pluralize

_MAX_LISTED_BYTES = 200 * KiB  # The run's record must fit in one Temporal payload.


@dataclass
class Rejections:
    listed: list[RejectedPath] = field(default_factory=list)
    unlisted: int = 0
    _bytes_left: int = _MAX_LISTED_BYTES

    def add(self, path: bytes, reason: str) -> None:
        text = paths.to_text(path[: paths.MAX_PATH])
        self._bytes_left -= len(ascii(text)) + 40
        if self._bytes_left < 0:
            self.unlisted += 1
        else:
            self.listed.append({"path": text, "reason": reason})

    def warnings(self) -> list[str]:
        more = pluralize(self.unlisted, "more path was", "more paths were")
        return [f"{more} rejected than fit here."] if self.unlisted else []


class ChangeValidator:
    """Takes the guest's listing one path at a time, and keeps the changes that are allowed."""

    def __init__(self, base: dict[bytes, Node], scope: Scope, ignore: Ignore) -> None:
        self.rejections = Rejections()
        self._unlisted = base  # Emptied as paths are listed, so what stays in it was deleted.
        self._scope = scope
        self._ignore = ignore
        self._changes: list[Change] = []
        self._unsupported: set[bytes] = set()
        self._count = 0
        self._rejected_as_invalid = b"\0"

    def add_entry(self, entry: Entry) -> None:
        if self._ignore.covers(entry.path, folder=is_folder(entry)):
            return
        if invalid_reason(entry):
            # One rejection covers a folder that is too deep and everything in it.
            if not paths.within(entry.path, self._rejected_as_invalid):
                self.rejections.add(entry.path, "invalid")
                self._rejected_as_invalid = entry.path or b"\0"
            self._unlisted.pop(entry.path, None)
            return
        self._count += 1
        paths.check_count(self._count)
        before, after = self._unlisted.pop(entry.path, None), Node.of(entry)
        if before and not self._scope.sees(entry.path, folder=is_folder(before)):
            if is_folder(before) and is_folder(after):
                return
            if not self._scope.may_replace_unseen(entry.path):
                before = None
        if not same_content_and_metadata(before, after):
            self._propose(Change(entry.path, before, after))

    def add_unsupported(self, path: bytes) -> None:
        """Note a file that cannot be stored, such as a FIFO. What is stored at its path is kept."""
        self._unsupported.add(path)
        if not self._ignore.covers(path, folder=False):
            self.rejections.add(path, "unsupported")

    def changes(self) -> list[Change]:
        """The allowed changes, including deletions. Call this after the whole listing."""
        for path, before in self._unlisted.items():
            folder = is_folder(before)
            if (
                self._scope.sees(path, folder=folder)
                and not self._ignore.covers(path, folder=folder)
                and self._unsupported.isdisjoint((path, *paths.parents(path)))
            ):
                self._propose(Change(path, before, None))
        self._unlisted.clear()
        changes, self._changes = self._changes, []
        return changes

    def _propose(self, change: Change) -> None:
        path, before, after = change
        write = self._scope.write
        # The guest makes the folders that `write` names. They are stored once they hold something.
        if before is None and is_folder(after) and (path in write.roots or path in write.above):
            return
        if (reason := self._scope.refusal(path)) is None:
            self._changes.append(change)
        elif not (is_folder(before) and same_content(before, after)):
            self.rejections.add(path, reason)
