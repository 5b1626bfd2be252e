"""The built-in images, `default` and `browser`, below the guest agent.

A name stays with the image that it first led to, whatever a later Midwatch would build, until the
operator updates it.
"""

import os
import ssl
import tarfile
import tempfile
from pathlib import Path

import certifi
from docker import APIClient
from docker.errors import APIError

from midwatch import sandbox_image
from midwatch.sandbox import bootstrap, builder, conda
from midwatch.sandbox.builder import Say, digest, id_of
from midwatch.settings import Settings

DEFAULT, BROWSER = NAMES = "default", "browser"
REGISTRY_BASE = f"debian:{bootstrap.RELEASE}-slim"
NO_REGISTRY = "mmdebstrap"  # The value of `base_image` that skips the registry.

# Docker repositories.
NAMED = "midwatch-built-in"  # One tag for each name and value of `base_image`.
PACKAGES = "midwatch-base"  # What an operator's Dockerfile starts FROM.
WITH_BROWSER = "midwatch-browser"
BOOTSTRAPPED = "midwatch-bootstrap"

_SOURCE = Path(sandbox_image.__file__).parent
_TOOLS = ("nodejs 24.*", "postgresql 18.*", "uv >=0.12")
_TOOLS_FOLDER = "/opt/tools"
_UNUSED_IN_TOOLS = ("tools/include", "tools/man", "tools/share/doc", "tools/share/man")


def find(api: APIClient, settings: Settings, name: str) -> str | None:
    """The id of the image that this name leads to, if it has been built."""
    found = id_of(api, name_tag(settings, name))
    if not found and name == DEFAULT and (found := _from_first_release(api)):
        builder.tag(api, found, name_tag(settings, name))
    return found


def ensure(api: APIClient, settings: Settings, name: str, say: Say) -> str:
    return find(api, settings, name) or update(api, settings, name, say)


def update(api: APIClient, settings: Settings, name: str, say: Say) -> str:
    """Point the name at this version's image, which is built if need be, and return its id."""
    built = _packages(api, settings, say) if name == DEFAULT else _browser(api, settings, say)
    builder.tag(api, built, name_tag(settings, name))
    return built


def outdated(api: APIClient, settings: Settings) -> list[str]:
    """The names that lead to an image of another version of Midwatch."""
    return [
        name
        for name in NAMES
        if find(api, settings, name) not in (None, id_of(api, recipe_tag(settings, name)))
    ]


def name_tag(settings: Settings, name: str) -> str:
    return f"{NAMED}:{name}-{digest({}, _chosen_base(settings))}"


def recipe_tag(settings: Settings, name: str) -> str:
    """The tag of the image that this version builds."""
    if name == BROWSER:
        return f"{WITH_BROWSER}:{digest(_recipe('browser'), recipe_tag(settings, DEFAULT))}"
    return f"{PACKAGES}:{digest(_recipe('.'), ' '.join((_chosen_base(settings), *_TOOLS)))}"


def _from_first_release(api: APIClient) -> str | None:
    """Midwatch 0.1 gave names no tags. Its jobs ran on the packages that it built last."""
    if api.images(NAMED) or not (found := api.images(PACKAGES)):
        return None
    return str(max(found, key=lambda image: image["Created"])["Id"])


def _packages(api: APIClient, settings: Settings, say: Say) -> str:
    tag = recipe_tag(settings, DEFAULT)

    def build() -> str:
        say("Building the sandbox image, which takes a few minutes the first time.")
        base = _chosen_base(settings) or _base(api, settings)
        with tempfile.TemporaryDirectory() as folder, builder.context(_recipe(".")) as context:
            conda.install(_TOOLS, Path(folder), _TOOLS_FOLDER)
            context.add(folder, "tools", filter=_needed_tool_file)
            return builder.from_context(api, "The sandbox image", context, {"BASE": base}, tag)

    return builder.once(api, tag, build)


def _browser(api: APIClient, settings: Settings, say: Say) -> str:
    tag = recipe_tag(settings, BROWSER)

    def build() -> str:
        find(api, settings, DEFAULT)  # Newer packages must not be taken for the first release's.
        arguments = {"BASE": _packages(api, settings, say)}
        if index := os.environ.get("PIP_INDEX_URL"):
            arguments["PIP_INDEX_URL"] = index
        say("Building the browser image, which takes a few minutes the first time.")
        # This machine's certificate authorities, which its package index may need.
        authorities = Path(ssl.get_default_verify_paths().cafile or certifi.where()).read_bytes()
        with builder.context(_recipe("browser") | {"authorities.pem": authorities}) as context:
            return builder.from_context(api, "The browser image", context, arguments, tag)

    return builder.once(api, tag, build)


def _recipe(folder: str) -> dict[str, bytes]:
    return {"Dockerfile": (_SOURCE / folder / "Dockerfile").read_bytes()}


def _needed_tool_file(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if member.name in _UNUSED_IN_TOOLS or member.name.endswith(".a"):
        return None
    member.mode = 0o755 if member.mode & 0o100 else 0o644  # Whatever this user's umask is.
    return member


def _chosen_base(settings: Settings) -> str:
    return "" if settings.base_image == NO_REGISTRY else settings.base_image or ""


def _base(api: APIClient, settings: Settings) -> str:
    bootstrapped = f"{BOOTSTRAPPED}:{bootstrap.RELEASE}"
    for present in (REGISTRY_BASE, bootstrapped):
        if id_of(api, present):
            return present
    if settings.base_image != NO_REGISTRY and _pull(api, REGISTRY_BASE):
        return REGISTRY_BASE
    with tempfile.TemporaryFile() as archive:
        bootstrap.write_base(archive)
        archive.seek(0)
        api.import_image_from_data(archive, repository=BOOTSTRAPPED, tag=bootstrap.RELEASE)
    return bootstrapped


def _pull(api: APIClient, reference: str) -> bool:
    try:
        api.pull(reference)
    except APIError:
        return False
    return id_of(api, reference) is not None  # A pull that breaks off midway raises nothing.
