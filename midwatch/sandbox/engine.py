"""Connects to dockerd, and translates its failures into Midwatch's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import docker
from docker.errors import APIError, DockerException

from midwatch.model.errors import Unavailable
from midwatch.settings import Settings

# Docker 20.10 to 29 have no API version in common, so the client negotiates one.
_VERSION = "auto"


def connect(settings: Settings, timeout: int = 120) -> docker.APIClient:
    with docker_call("answer"):
        return docker.APIClient(settings.docker_host, _VERSION, timeout, max_pool_size=64)


@contextmanager
def docker_call(action: str) -> Iterator[None]:
    """Raise Docker errors as Unavailable. `action` completes "dockerd did not ..."."""
    try:
        yield
    except (DockerException, OSError) as error:
        raise Unavailable(
            f"dockerd did not {action} ({_cause(error)}); run `midwatch doctor`."
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, APIError):
        return " ".join(str(error.explanation).split())
    # docker-py wraps the OS error in four layers of its own, so match on the text.
    if "timed out" in str(error):
        return "it hangs, or the host is overloaded"
    return (
        "this user may not use it" if "Permission denied" in str(error) else "it cannot be reached"
    )
