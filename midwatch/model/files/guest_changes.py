"""The host's check of what a guest says its workspace holds. This is the check that counts."""

from dataclasses import dataclass, field

from midwatch.model.files import paths
from midwatch.model.files.entry import Entry
from midwatch.model.files.ignore import Ignore
from midwatch.model.files.scope import Scope
from midwatch.model.files.tree import Change, Node, alike, fault, is_folder, same_content
from midwatch.model.files.types import RejectedPath
from midwatch.model.units import KiB

_RECORD_ROOM = 200 * KiB  # The record travels in one Temporal payload.


@dataclass
class Rejections:
    listed: list[RejectedPath] = field(default_factory=list)
    unlisted: int = 0
    _room: int = _RECORD_ROOM

    def add(self, path: bytes, reason: str) -> None:
        text = paths.to_text(path[: paths.MAX_PATH])
        self._room -= len(ascii(text)) + 40
        if self._room < 0:
            self.unlisted += 1
        else:
            self.listed.append({"path": text, "reason": reason})

    def warnings(self) -> list[str]:
        return [f"{self.unlisted} more paths were rejected than fit here."] if self.unlisted else []


class Vetting:
    """Takes the guest's listing one path at a time, and keeps the changes that are allowed."""

    def __init__(self, base: dict[bytes, Node], scope: Scope, ignore: Ignore) -> None:
        self.rejections = Rejections()
        self._unlisted = base  # Emptied as paths are listed, so what stays in it was deleted.
        self._scope = scope
        self._ignore = ignore
        self._changes: list[Change] = []
        self._left_out: set[bytes] = set()
        self._count = 0
        self._rejected_as_invalid = b"\0"

    def see(self, entry: Entry) -> None:
        if self._ignore.covers(entry.path, folder=is_folder(entry)):
            return
        if fault(entry):
            # One line stands for a folder that is too deep, and for all that it holds.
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
        if not alike(before, after):
            self._propose(Change(entry.path, before, after))

    def leave_out(self, path: bytes) -> None:
        """The guest has something here that cannot be stored, so what was stored stays."""
        self._left_out.add(path)
        if not self._ignore.covers(path, folder=False):
            self.rejections.add(path, "unsupported")

    def changes(self) -> list[Change]:
        """Once the listing has ended."""
        for path, before in self._unlisted.items():
            folder = is_folder(before)
            if (
                self._scope.sees(path, folder=folder)
                and not self._ignore.covers(path, folder=folder)
                and self._left_out.isdisjoint((path, *paths.parents(path)))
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
