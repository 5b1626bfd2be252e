"""Local folders, made and read back by other means than the client's."""

import os
import stat


def make(folder, contents):
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return folder


def read(folder):
    found = ((path, facts[0]) for path, facts in describe(folder).items())
    return {path: content for path, content in found if isinstance(content, bytes)}


def describe(folder):
    """Content or target, mode and time of everything but the sync state."""
    found = {}
    for top, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".midwatch"]
        for path in (os.path.join(top, name) for name in folders + names):
            status, content = os.lstat(path), None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, folder)] = (content, status.st_mode, status.st_mtime_ns)
    return found
