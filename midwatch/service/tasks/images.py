"""The sandbox images that the live hosts offer to tasks."""

from midwatch.model.access import Caller, Right
from midwatch.model.images import HostImage
from midwatch.model.page import Page, page_of
from midwatch.records import host_images
from midwatch.records.database import Transaction
from midwatch.sandbox import image
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.runs import scheduler


def listing(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None, limit: int
) -> Page[HostImage]:
    access.tenant(ctx, caller, tenant_name, Right.READ)
    found: list[HostImage] = []
    with ctx.db.read() as tx:
        for host in scheduler.known_hosts(ctx, tx):
            built = {each["name"]: each for each in host_images.of_host(tx, host.id)}
            for name in host.images:
                details = built.get(name, {})
                found.append(
                    HostImage(
                        name=name,
                        host=host.id,
                        id=details.get("id"),
                        size=details.get("size"),
                        built_at=details.get("built_at"),
                    )
                )
    later = sorted((each for each in found if _cursor(each) > (after or "")), key=_cursor)
    return page_of(later, limit, _cursor)


def warnings(ctx: Context, tx: Transaction, name: str) -> list[str]:
    """With no host to ask, nothing is known, and there is no warning."""
    if name == image.DEFAULT:
        return []
    offered = {each for host in scheduler.known_hosts(ctx, tx) for each in host.images}
    if not offered or name in offered:
        return []
    return [
        f"No host has the image {name}; use one that `midwatch image ls` lists, or have the "
        f"operator add it with `midwatch image build {name} DIR`."
    ]


def report(ctx: Context, host_id: str) -> None:
    """Store what this host's images are, if that has changed."""
    built = image.ready(ctx.settings)
    with ctx.db.read() as tx:
        if host_images.of_host(tx, host_id) == built:
            return
    with ctx.db.write("hosts") as tx:
        host_images.put(tx, host_id, built)


def _cursor(found: HostImage) -> str:
    return f"{found['name']} {found['host']}"
