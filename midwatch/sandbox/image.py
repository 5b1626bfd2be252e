"""Sandbox images: a base (the default packages or an operator's image) plus the guest agent.

Each part is tagged with a hash of its inputs, so it is rebuilt only when they change, and two
versions of Midwatch can share one dockerd.
"""

import hashlib
import tempfile
import threading
from contextlib import closing
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TypedDict

from docker import APIClient
from docker.errors import APIError, NotFound

from midwatch import sandbox_image
from midwatch.model import errors
from midwatch.model.names import check_name
from midwatch.model.units import format_time
from midwatch.sandbox import bootstrap
from midwatch.sandbox.builder import Say, from_files, from_source, quiet
from midwatch.sandbox.engine import connect, docker_call
from midwatch.settings import Settings

DEFAULT = "default"
REGISTRY_BASE = "debian:bookworm-slim"
NO_REGISTRY = "mmdebstrap"  # The value of `base_image` that skips the registry.

_PACKAGES = "midwatch-base"  # What an operator's Dockerfile starts FROM.
_BOOTSTRAPPED = "midwatch-bootstrap"
_OWN = "midwatch-own"
_WITH_AGENT = "midwatch-sandbox"
_SOURCE = Path(sandbox_image.__file__).parent


class Image(TypedDict):
    name: str
    id: str  # As in the record of a run.
    size: int
    built_at: str


_building = threading.Lock()


def ensure(settings: Settings, say: Say = quiet) -> str:
    """Build whatever the default image lacks, and return its tag."""
    with closing(connect(settings)) as api, docker_call("build the sandbox image"):
        packages = _packages(api, settings, say)
        _with_agent(api, packages)
        return _agent_tag(packages)


def resolve(api: APIClient, settings: Settings, name: str) -> str:
    """The id of the image that a task calls `name`, with this version's agent in it."""
    with docker_call("find the sandbox image"):
        base_id = _packages(api, settings, quiet) if name == DEFAULT else _id(api, f"{_OWN}:{name}")
        if base_id is None:
            raise errors.NotFound(
                f"This host has no image named {name}; the operator adds it with "
                f"`midwatch image build {name} DIR`."
            )
        return _with_agent(api, base_id)


def names(api: APIClient) -> list[str]:
    with docker_call("list its images"):
        tags = [tag for image in api.images(_OWN) for tag in image["RepoTags"] or ()]
    own = (tag.removeprefix(f"{_OWN}:") for tag in tags if tag.startswith(f"{_OWN}:"))
    return [DEFAULT, *sorted(own)]


def build(settings: Settings, name: str, folder: Path, say: Say = quiet) -> Image:
    """Build an operator's Dockerfile. It is tagged only after the agent installs in it."""
    if check_name("image", name) == DEFAULT:
        raise errors.Invalid("The image named default is Midwatch's own; choose another name.")
    if not (folder / "Dockerfile").is_file():
        raise errors.Invalid(
            f"There is no Dockerfile in {folder}; write one that starts `FROM {_PACKAGES}`."
        )
    with closing(connect(settings)) as api, docker_call("build the image"):
        api.tag(_packages(api, settings, say), _PACKAGES, "latest")
        built = from_source(api, f"The Dockerfile in {folder}", say, path=str(folder))
        _with_agent(api, built)
        api.tag(built, _OWN, name)
        return _describe(api, settings, name)


def described(settings: Settings) -> list[Image]:
    with closing(connect(settings)) as api, docker_call("list its images"):
        return [_describe(api, settings, name) for name in names(api)]


def _describe(api: APIClient, settings: Settings, name: str) -> Image:
    found = api.inspect_image(resolve(api, settings, name))  # type: ignore[no-untyped-call]
    built_at = format_time(datetime.fromisoformat(found["Created"]))
    return Image(name=name, id=found["Id"], size=found["Size"], built_at=built_at)


def _packages(api: APIClient, settings: Settings, say: Say) -> str:
    files = {"Dockerfile": (_SOURCE / "Dockerfile").read_bytes()}
    chosen = "" if settings.base_image in (None, NO_REGISTRY) else settings.base_image
    tag = f"{_PACKAGES}:{_digest(files, chosen or '')}"
    if found := _id(api, tag):
        return found
    with _building:
        if found := _id(api, tag):
            return found
        say("Building the sandbox image, which takes a few minutes the first time.")
        return from_files(api, "The sandbox image", files, chosen or _base(api, settings), tag)


def _base(api: APIClient, settings: Settings) -> str:
    for present in (REGISTRY_BASE, _BOOTSTRAPPED):
        if _id(api, present):
            return present
    if settings.base_image != NO_REGISTRY and _pull(api, REGISTRY_BASE):
        return REGISTRY_BASE
    with tempfile.TemporaryFile() as archive:
        bootstrap.write_base(archive)
        archive.seek(0)
        api.import_image_from_data(archive, repository=_BOOTSTRAPPED)
    return _BOOTSTRAPPED


def _pull(api: APIClient, reference: str) -> bool:
    try:
        api.pull(reference)
    except APIError:
        return False
    return _id(api, reference) is not None  # A pull that breaks off midway raises nothing.


def _with_agent(api: APIClient, base_id: str) -> str:
    tag, files = _agent_tag(base_id), _agent_files()
    if found := _id(api, tag):
        return found
    with _building:
        return _id(api, tag) or from_files(api, "The guest agent's layer", files, base_id, tag)


@cache
def _agent_tag(base_id: str) -> str:
    return f"{_WITH_AGENT}:{_digest(_agent_files(), base_id)}"


@cache
def _agent_files() -> dict[str, bytes]:
    files = {
        f"midwatch/sandbox_image/{path.relative_to(_SOURCE)}": path.read_bytes()
        for path in _SOURCE.rglob("*.py")
    }
    dockerfile = (_SOURCE / "agent" / "Dockerfile").read_bytes()
    return files | {"midwatch/__init__.py": b"", "Dockerfile": dockerfile}


def _digest(files: dict[str, bytes], base: str) -> str:
    digest = hashlib.sha256(base.encode())
    for name, content in sorted(files.items()):
        digest.update(b"\0%s\0%d\0%s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16]


def _id(api: APIClient, reference: str) -> str | None:
    try:
        return str(api.inspect_image(reference)["Id"])  # type: ignore[no-untyped-call]
    except NotFound:
        return None
