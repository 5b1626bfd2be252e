"""Removes the environments, agent layers and bases that no name and no container uses.

Other installations may share the dockerd, and each version of Midwatch has its own agent layers. So
every worker tags the images that it uses again, and goes by Docker's time of the last tagging.
"""

from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from docker import APIClient
from docker.errors import APIError

from midwatch.sandbox import builder, built_in_images, image, layers
from midwatch.sandbox.built_in_images import BOOTSTRAPPED, NAMED, PACKAGES, WITH_BROWSER
from midwatch.sandbox.engine import connect, docker_call
from midwatch.settings import Settings

_KEEP_UNUSED = timedelta(days=7)

_NAMES = (f"{NAMED}:", f"{image.OWN}:")
_PARTS = tuple(
    f"{repository}:"
    for repository in (layers.REPOSITORY, image.WITH_AGENT, PACKAGES, WITH_BROWSER, BOOTSTRAPPED)
)


def remove_unused(settings: Settings, unused_since: datetime | None = None) -> list[str]:
    """Returns the tags that it removed. Docker keeps the layers that other images are built on."""
    removed, unused_since = [], unused_since or datetime.now(UTC) - _KEEP_UNUSED
    with closing(connect(settings)) as api, docker_call("remove unused images"):
        built_in_images.find(api, settings, image.DEFAULT)  # Names the first release's image.
        images = api.images()
        named = {found["Id"] for found in images if _tags(found, _NAMES)}
        in_use = named | {builder.id_of(api, image.agent_tag(base_id)) for base_id in named}
        in_use |= {container["ImageID"] for container in api.containers(all=True)}
        for found in images:
            # Docker answers 404 or 409 if another worker removes or starts the image meanwhile.
            with suppress(APIError):
                for tag in _tags(found, _PARTS):
                    if found["Id"] in in_use:
                        builder.tag(api, tag, tag)
                    elif _last_used(api, tag) < unused_since:
                        api.remove_image(tag)
                        removed.append(tag)
    return removed


def _tags(found: dict[str, Any], repositories: tuple[str, ...]) -> list[str]:
    return [tag for tag in found["RepoTags"] or () if tag.startswith(repositories)]


def _last_used(api: APIClient, tag: str) -> datetime:
    found = api.inspect_image(tag)  # type: ignore[no-untyped-call]
    times = found["Created"], found.get("Metadata", {}).get("LastTagTime")
    return max(map(datetime.fromisoformat, filter(None, times)))
