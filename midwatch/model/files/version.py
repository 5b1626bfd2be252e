"""One committed state of a workspace."""

from datetime import datetime

import msgspec

from midwatch.model.files.tree import Node


class Version(msgspec.Struct, frozen=True):
    """Its marker in the bucket holds just this, so it is a stored format. Its parent is the
    version with the number before."""

    tenant_id: str
    workspace: str
    number: int
    root: Node
    time: datetime
    actor: str
    action: str  # push, run or restore
    run_id: str | None
    added: int
    changed: int
    deleted: int
    paths: list[str]  # The first few of those.
