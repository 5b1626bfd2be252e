"""An in-memory guest that enforces nothing, so that tests exercise the host's own checks."""

import hashlib

from midwatch.model.files import paths
from midwatch.model.files.entry import Entry, Kind

MTIME = 1_600_000_000_123_456_789


def file_entry(path, content, mode=0o644, mtime_ns=MTIME):
    return Entry(path, Kind.FILE, mode, mtime_ns, len(content), hashlib.sha256(content).digest())


class FakeGuest:
    def __init__(self):
        self.entries = {}
        self.contents = {}
        self.notes = {}
        self.traced = None  # What `reads` gives.

    def reads(self):
        return self.traced

    def send_files(self, area, files):
        for entry, chunks in files:
            if area == "notes":
                self.notes[entry.path] = b"".join(chunks)
            else:
                self.entries[entry.path], self.contents[entry.path] = entry, b"".join(chunks)

    def protect(self, read_only, writable):
        pass

    def list_files(self, most_bytes):
        return [self.entries[path] for path in sorted(self.entries, key=paths.order)]

    def read_files(self, wanted):
        return ((self.entries[path], iter([self.contents[path]])) for path in wanted)

    def replace_file(self, entry, chunks, expected):
        there = self.entries.get(entry.path)
        if unchanged := (there.sha256 if there else None) == expected:
            self.send_files("workspace", [(entry, chunks)])
        return unchanged

    def remove_file(self, path, expected):
        if unchanged := path in self.entries and self.entries[path].sha256 == expected:
            del self.entries[path]
        return unchanged

    def write(self, path, content, **more):
        self.put(file_entry(path.encode(), content, **more))
        self.contents[path.encode()] = content

    def link(self, path, target):
        self.put(Entry(path.encode(), Kind.LINK, 0o777, MTIME, target=target))

    def put(self, entry):
        self.remove(entry.path.decode())
        for folder in paths.parents(entry.path):
            if folder not in self.entries or self.entries[folder].kind is not Kind.FOLDER:
                self.entries[folder] = Entry(folder, Kind.FOLDER, 0o755, MTIME)
        self.entries[entry.path] = entry

    def remove(self, path):
        for inside in [p for p in self.entries if paths.within(p, path.encode())]:
            del self.entries[inside]

    def files(self):
        found = (path for path, entry in self.entries.items() if entry.kind is Kind.FILE)
        return {path.decode(): self.contents[path] for path in found}
