"""Sandbox images: a base (a built-in image or an operator's own) plus the guest agent.

Each part is tagged with a hash of its inputs, so it is rebuilt only when they change, and two
versions of Midwatch can share one dockerd.
"""

from contextlib import closing
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TypedDict

from docker import APIClient

from midwatch import sandbox_image
from midwatch.model import errors
from midwatch.model.names import check_name
from midwatch.model.units import format_time
from midwatch.sandbox import builder, built_in_images
from midwatch.sandbox.builder import Say, digest, from_source, id_of, quiet
from midwatch.sandbox.built_in_images import DEFAULT as DEFAULT
from midwatch.sandbox.built_in_images import PACKAGES
from midwatch.sandbox.engine import connect, docker_call
from midwatch.settings import Settings

# Docker repositories.
OWN = "midwatch-own"
WITH_AGENT = "midwatch-sandbox"

_SOURCE = Path(sandbox_image.__file__).parent


class Image(TypedDict):
    name: str
    id: str  # As in the record of a run.
    size: int
    built_at: str


def ensure(settings: Settings, say: Say = quiet, name: str = DEFAULT) -> str:
    """Build whatever a built-in image lacks, and return its tag."""
    with closing(connect(settings)) as api, docker_call("build the sandbox image"):
        base_id = built_in_images.ensure(api, settings, name, say)
        _with_agent(api, base_id)
        return agent_tag(base_id)


def resolve(api: APIClient, settings: Settings, name: str) -> str:
    """The id of the image that a task calls `name`, with this version's agent in it.

    The first call for a built-in image builds it, which takes minutes.
    """
    with docker_call("find the sandbox image"):
        base_id = base_of(api, settings, name)
        if base_id is None and name not in built_in_images.NAMES:
            raise errors.NotFound(
                f"This host has no image named {name}; the operator adds it with "
                f"`midwatch image build {name} DIR`."
            )
        return _with_agent(api, base_id or built_in_images.ensure(api, settings, name, quiet))


def base_of(api: APIClient, settings: Settings, name: str) -> str | None:
    """The id of the named image below its agent, if it is built. An operator's own comes first."""
    if name != DEFAULT and (own := id_of(api, f"{OWN}:{name}")):
        return own
    return built_in_images.find(api, settings, name) if name in built_in_images.NAMES else None


def names(api: APIClient) -> list[str]:
    """The images that a task can use on this host, even if its first run must build one."""
    with docker_call("list its images"):
        tags = [tag for image in api.images(OWN) for tag in image["RepoTags"] or ()]
    own = {tag.removeprefix(f"{OWN}:") for tag in tags if tag.startswith(f"{OWN}:")}
    return [*built_in_images.NAMES, *sorted(own.difference(built_in_images.NAMES))]


def build(settings: Settings, name: str, folder: Path, say: Say = quiet) -> Image:
    """Build an operator's Dockerfile. It is tagged only after the agent installs in it."""
    if check_name("image", name) == DEFAULT:
        raise errors.Invalid("The image named default is Midwatch's own; choose another name.")
    if not (folder / "Dockerfile").is_file():
        raise errors.Invalid(
            f"There is no Dockerfile in {folder}; write one that starts `FROM {PACKAGES}`."
        )
    with closing(connect(settings)) as api, docker_call("build the image"):
        api.tag(built_in_images.ensure(api, settings, DEFAULT, say), PACKAGES, "latest")
        built = from_source(api, f"The Dockerfile in {folder}", say, path=str(folder))
        image_id = _with_agent(api, built)
        api.tag(built, OWN, name)
        return _describe(api, name, image_id)


def update(settings: Settings, name: str, say: Say = quiet) -> Image:
    """Move a built-in image to the one that this version builds. Running jobs keep theirs."""
    if name not in built_in_images.NAMES:
        raise errors.Invalid(
            f"Only {' and '.join(built_in_images.NAMES)} are built in; build your own image again "
            f"with `midwatch image build {name} DIR`."
        )
    with closing(connect(settings)) as api, docker_call("build the image"):
        built = built_in_images.update(api, settings, name, say)
        return _describe(api, name, _with_agent(api, built))


def update_advice(settings: Settings) -> str:
    """A sentence for each built-in image that another version of Midwatch built."""
    with closing(connect(settings)) as api, docker_call("list its images"):
        return " ".join(
            f"A newer {name} image is available; `midwatch image update {name}` moves jobs to it."
            for name in built_in_images.outdated(api, settings)
        )


def described(settings: Settings) -> list[Image]:
    """The images that are built. It adds this version's agent to any that lacks it."""
    with closing(connect(settings)) as api, docker_call("list its images"):
        built = [name for name in names(api) if base_of(api, settings, name)]
        return [_describe(api, name, resolve(api, settings, name)) for name in built]


def ready(settings: Settings) -> list[Image]:
    """The images that a sandbox can start from with no build at all."""
    with closing(connect(settings)) as api, docker_call("list its images"):
        return [
            _describe(api, name, image_id)
            for name in names(api)
            if (base_id := base_of(api, settings, name))
            and (image_id := id_of(api, agent_tag(base_id)))
        ]


def _describe(api: APIClient, name: str, image_id: str) -> Image:
    found = api.inspect_image(image_id)  # type: ignore[no-untyped-call]
    built_at = format_time(datetime.fromisoformat(found["Created"]))
    return Image(name=name, id=image_id, size=found["Size"], built_at=built_at)


def _with_agent(api: APIClient, base_id: str) -> str:
    tag = agent_tag(base_id)

    def build() -> str:
        with builder.context(_agent_files()) as context:
            arguments = {"BASE": base_id}
            return builder.from_context(api, "The guest agent's layer", context, arguments, tag)

    return builder.once(api, tag, build)


@cache
def agent_tag(base_id: str) -> str:
    return f"{WITH_AGENT}:{digest(_agent_files(), base_id)}"


@cache
def _agent_files() -> dict[str, bytes]:
    files = {
        f"midwatch/sandbox_image/{path.relative_to(_SOURCE)}": path.read_bytes()
        for path in _SOURCE.rglob("*.py")
    }
    dockerfile = (_SOURCE / "agent" / "Dockerfile").read_bytes()
    return files | {"midwatch/__init__.py": b"", "Dockerfile": dockerfile}
