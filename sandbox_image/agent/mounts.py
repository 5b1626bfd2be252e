"""Mounts parts of the workspace read-only, so that a forbidden write fails at once.

This is not a security boundary: the host checks every change again after the job.
"""

import os
from contextlib import suppress

from midwatch.sandbox_image import layout
from midwatch.sandbox_image.agent.folder import Cursor, Folder
from midwatch.sandbox_image.agent.kernel import bind
from midwatch.sandbox_image.protocol import Item, Protect

_VIEW = f"{layout.PRIVATE}/workspace"
_MAX_MOUNTS = 4000  # gVisor allows 10,000.


def protect(workspace: Folder, request: Protect) -> Folder:
    """Returns the agent's own view of the workspace, in which all stays writable."""
    view = Folder(_VIEW, workspace.owner)
    if workspace.path == view.path:
        return view  # The host retried the request.
    os.makedirs(view.path, exist_ok=True)
    bind(workspace.path, view.path, read_only=False)
    with Cursor(view) as cursor:
        read_only = {_writable_root(cursor, path): False for path in request.writable}
        read_only |= dict.fromkeys(request.read_only, True)
        if read_only.pop(b"", request.confined):
            bind(view.path, workspace.path, read_only=True)
        # Writable paths are first in the dict, so the cap never drops one that the job needs.
        for path in sorted(list(read_only)[:_MAX_MOUNTS]):  # Outer before inner.
            found = cursor.describe(path)
            # A mount on a link would land wherever that points.
            if isinstance(found, Item) and found.kind != "link":
                source, target = (b"%s/%s" % (root.path, path) for root in (view, workspace))
                bind(source, target, read_only=read_only[path])
    return view


def _writable_root(cursor: Cursor, path: bytes) -> bytes:
    """The file or folder that must be writable for the job to write `path`."""
    with suppress(OSError):  # A parent is a file or a link, not a folder.
        cursor.locate(path, make=True)
    path = path.rstrip(b"/")
    while path:
        if isinstance(found := cursor.describe(path), Item) and found.kind != "link":
            break
        path = path.rpartition(b"/")[0]
    return path
