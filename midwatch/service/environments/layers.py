"""A host's copies of environments, as image layers."""

import hashlib

from midwatch.model.dependencies.types import BuildStatus
from midwatch.model.errors import Damaged, Unavailable
from midwatch.model.files.tree import EMPTY, walk
from midwatch.records import environments
from midwatch.records.environments import Build
from midwatch.sandbox.layers import Files
from midwatch.sandbox.registry import Sandboxes
from midwatch.service import disk
from midwatch.service.context import Context
from midwatch.service.environments import requests
from midwatch.service.workspaces.store import Store


def for_image(
    ctx: Context, sandboxes: Sandboxes, tenant_id: str, key: str, image_id: str
) -> tuple[Build, str] | None:
    """The environment that works on this image, and the id of the image with it added."""
    platform = sandboxes.layers.platform(image_id)
    with ctx.db.read() as tx:
        found = (b for b in requests.ready(tx, tenant_id, key) if b.platform == platform)
        if (build := next(found, None)) is None:
            return None
    try:
        return build, ensure(ctx, sandboxes, build, image_id)
    except Damaged:
        with ctx.db.read() as tx:
            if build in requests.ready(tx, tenant_id, key):
                raise
        raise Unavailable("The environment was replaced while it was read; try again.") from None


def ensure(ctx: Context, sandboxes: Sandboxes, build: Build, image_id: str) -> str:
    def files() -> Files:
        root = build.root or EMPTY
        # dockerd holds two copies while it commits the layer.
        if disk.room(ctx.settings, sandboxes.data_folder) < 2 * root.size:
            raise Unavailable(
                "The host's disk has no room for the task's dependencies; ask the operator to "
                "make room."
            )
        store = Store(ctx, build.tenant_id)
        return store.reader.files(list(walk(store.trees, root)))

    return sandboxes.layers.ensure(image_id, _name(build), files)


def remove_unused(ctx: Context, sandboxes: Sandboxes) -> None:
    """Periodic: remove the layers whose environment or tenant was removed."""

    def wanted() -> set[str]:
        with ctx.db.read() as tx:
            return set(map(_name, environments.matching(tx, status=BuildStatus.READY)))

    sandboxes.layers.remove_except(wanted)


def _name(build: Build) -> str:
    return hashlib.sha256(f"{build.tenant_id} {build.digest}".encode()).hexdigest()[:32]
