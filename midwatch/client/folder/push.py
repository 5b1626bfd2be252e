"""Sends what has changed in a folder since its last push or pull."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from midwatch.client.folder.disk import Disk
from midwatch.client.folder.remote import Remote
from midwatch.client.folder.state import State
from midwatch.model.errors import Invalid, NotFound, RateLimited, Unavailable
from midwatch.model.files import paths, repository
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.ignore import IGNORE_FILE, Ignore
from midwatch.model.files.merge import describe_conflicts
from midwatch.model.files.repository import Winner
from midwatch.model.files.transfer import Item, Items
from midwatch.model.files.tree import is_folder, same_content, same_content_and_metadata
from midwatch.model.files.types import Progress, Pushed

_MAX_TRIES = 3


class Push:
    """`must_hash` selects the files to hash even though their size and mtime are unchanged."""

    def __init__(
        self,
        remote: Remote,
        disk: Disk,
        *,
        delete: bool,
        progress: Progress | None = None,
        must_hash: Callable[[bytes], bool] = lambda _: True,
    ) -> None:
        if not disk.folder.is_dir():
            raise Invalid(f"{disk.folder} is not a folder; name the folder that holds the files.")
        self._remote, self._disk = remote, disk
        self._progress = progress or (lambda done, total: None)
        self._must_hash = must_hash
        self._warnings: list[str] = []
        self._sent: dict[bytes, Entry] = {}
        self._done = self._total = 0
        self.state = State(disk, remote)
        self.written, self.removed = self._compare(delete)

    def send(self) -> Pushed:
        pushed: Pushed = {
            "version": self.state.head or None,
            "added": 0,
            "changed": 0,
            "deleted": 0,
            "stored_bytes": 0,
            "conflicts": [],
            "warnings": [],
        }
        changed = self.removed or not all(map(_is_folder_mtime_change, self.written))
        if changed:
            pushed = self._send_with_retries()
            for entry in self.removed:
                del self.state.entries[entry.path]
            self.state.entries |= self._sent
        if changed or not self.state.known:
            try:
                self.state.save(pushed["version"])
            except OSError as error:
                self._warnings.append(
                    f"{self.state.path.parent} cannot be written ({error.strerror}), so the next "
                    "push from here cannot tell your edits from files that are out of date."
                )
        elif self.state.has_new_digests:  # As after a pull. Saving them speeds up the next push.
            with suppress(OSError):
                self.state.save(None)
        pushed["warnings"] += self._warnings
        return pushed

    def _compare(self, delete: bool) -> tuple[list[Item], list[Entry]]:
        ignore = self._disk.ignore() or self._remote_ignore()
        local = self._scan(ignore)

        def mirrors(path: bytes) -> bool:
            """Whether this path is deleted if it is gone here. A `.git` folder is sent whole."""
            return delete or is_folder(local.get(repository.root_of(path) or b""))

        def blocking_parent(path: bytes) -> bytes | None:
            """The ancestor of this path, if any, that exists locally and is not a folder."""
            above = (p for p in paths.parents(path) if p in local and not is_folder(local[p]))
            return next(above, None)

        if not self.state.known and self.state.head:
            # A folder that was never synced has no base, so its files override the head's.
            _, head = self._remote.manifest(version=self.state.head)
            self.state.entries = {
                p: e for p, e in head.items() if mirrors(p) or p in local or blocking_parent(p)
            }
        held = self._merge_repositories(local, ignore, delete)
        base, removed = self.state.entries, []
        for path, entry in base.items():
            if path in local or path in held or ignore.covers(path, folder=is_folder(entry)):
                continue
            if (blocker := blocking_parent(path)) and local[blocker] is None:
                continue  # The path is skipped, so its stored version is kept.
            if mirrors(path):
                removed.append(entry)
            elif blocker:
                raise Invalid(
                    f"{paths.to_text(blocker)} is a folder in the workspace and not here, so "
                    "nothing was pushed; rename yours, or push with --delete to remove what that "
                    "holds."
                )
        items = (self._item(e, base.get(p)) for p, e in local.items() if e and p not in held)
        return [item for item in items if item], removed

    def _scan(self, ignore: Ignore) -> dict[bytes, Entry | None]:
        local = {}
        for path, entry in self._disk.scan(ignore):
            local[path] = entry
            paths.check_count(len(local))
            if entry is None:
                self._warnings.append(
                    f"{paths.to_text(path)} is a FIFO, socket or device; left out."
                )
            else:
                paths.check_size(path, entry.size)
        return local

    def _merge_repositories(
        self, local: dict[bytes, Entry | None], ignore: Ignore, delete: bool
    ) -> set[bytes]:
        """Rebase each `.git` folder that the workspace has changed too. Returns what to hold back.

        A contested one loses its base, so that the server gets all of it and keeps both sides.
        """
        held: set[bytes] = set()
        folders = repository.by_root((path, entry) for path, entry in local.items() if entry)
        for root, base in repository.by_root(self.state.entries.items()).items():
            here = folders.get(root, {})
            if not (self.state.known and (is_folder(here.get(root)) or (delete and not here))):
                continue
            kept = {p: e for p, e in base.items() if ignore.covers(p, folder=is_folder(e))}
            ours = kept | {path: self._hashed(e, base.get(path)) for path, e in here.items()}
            if not (is_folder(base.get(root)) and repository.differences(base, ours)):
                continue
            theirs = self._remote_listing(root)
            if not repository.differences(base, theirs):
                continue
            ours = {p: e if e.sha256 else self._hashed(e, theirs.get(p)) for p, e in ours.items()}
            winner = repository.winner(root, base, ours, theirs)
            if winner is Winner.THEIRS:
                held |= base.keys() | ours.keys()
                continue
            for path in base:
                del self.state.entries[path]
            if winner is Winner.OURS:
                self.state.entries |= theirs
            elif not (here and theirs):
                self._warnings += describe_conflicts({root: None}).values()
        return held

    def _remote_listing(self, root: bytes) -> dict[bytes, Entry]:
        """The head's entries below a folder of the base, with the base's entry for the folder."""
        try:
            _, entries = self._remote.manifest(path=paths.to_text(root))
        except NotFound:
            return {}
        return {root: self.state.entries[root]} | entries

    def _remote_ignore(self) -> Ignore:
        """The workspace's ignore rules also apply to a folder that has never pulled them."""
        if self.state.head and IGNORE_FILE not in self.state.entries:
            with suppress(NotFound):
                for _, content in self._remote.download([IGNORE_FILE]):
                    return Ignore(next(content, b""))
        return Ignore()

    def _item(self, entry: Entry, before: Entry | None) -> Item | None:
        entry = self._hashed(entry, before)
        return None if same_content_and_metadata(before, entry) else Item(entry, before)

    def _hashed(self, entry: Entry, before: Entry | None) -> Entry:
        """The entry with its hash, unless its size already shows that it has changed."""
        if before and entry.kind is before.kind is Kind.FILE and entry.size == before.size:
            if entry.mtime_ns == before.mtime_ns and not self._must_hash(entry.path):
                return replace(entry, sha256=before.sha256)
            with suppress(FileNotFoundError):
                return self._disk.hashed(entry)
        return entry

    def _send_with_retries(self) -> Pushed:
        """Retrying is safe, because a push is idempotent."""
        for _ in range(_MAX_TRIES - 1):
            with suppress(Unavailable, RateLimited):
                return self._remote.push(self._items())
        return self._remote.push(self._items())

    def _items(self) -> Items:
        self._sent, self._done = {}, 0
        self._total = sum(item.after.size for item in self.written if item.after)
        yield from ((Item(None, entry), ()) for entry in self.removed)
        for item in self.written:
            assert item.after
            if item.after.kind is not Kind.FILE or same_content(item.before, item.after):
                self._sent[item.after.path] = item.after
                yield item, ()
                continue
            with suppress(FileNotFoundError):  # It was deleted after the folder was scanned.
                yield item, self._content(item.after, self._disk.open(item.after.path))

    def _content(self, entry: Entry, descriptor: int) -> Iterator[bytes]:
        digest, size = self._disk.digests.new(), 0
        for block in digest.hash_blocks(self._disk.read(descriptor), entry.size):
            size += len(block)
            self._progress(self._done + size, self._total)
            yield block
        self._done += size
        self._sent[entry.path] = replace(entry, size=size, sha256=digest.value)


def _is_folder_mtime_change(item: Item) -> bool:
    before, after = item.before, item.after
    if before is None or after is None:
        return False
    return is_folder(before) and is_folder(after) and before.mode == after.mode
