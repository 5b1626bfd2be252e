"""One committed state of a workspace."""

from datetime import datetime

import msgspec

from midwatch.model.files.tree import Node


class Version(msgspec.Struct, frozen=True):
    """A stored format: this is the content of the version's marker in the bucket.

    A version's parent is the one with the previous number.
    """

    tenant_id: str
    workspace: str
    number: int
    root: Node
    time: datetime
    actor: str
    action: str  # push, run, restore or undo
    run_id: str | None
    added: int
    changed: int
    deleted: int
    paths: list[str]  # The first few changed paths.
