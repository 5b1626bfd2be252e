"""The connection to dockerd, with its failures as Midwatch's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import docker
from docker.errors import APIError, DockerException

from midwatch.model.errors import Unavailable
from midwatch.settings import Settings

# Docker 20.10 to 29 have no version in common, so the client has to ask.
_VERSION = "auto"


def connect(settings: Settings, timeout: int = 120) -> docker.APIClient:
    with asking("answer"):
        return docker.APIClient(settings.docker_host, _VERSION, timeout, max_pool_size=64)


@contextmanager
def asking(to: str) -> Iterator[None]:
    """Wrap calls to dockerd. `to` completes the sentence "dockerd did not ..."."""
    try:
        yield
    except (DockerException, OSError) as error:
        raise Unavailable(
            f"dockerd did not {to} ({_cause(error)}); run `midwatch doctor`."
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, APIError):
        return " ".join(str(error.explanation).split())
    # The client buries the system's error under four of its own.
    return (
        "this user may not use it" if "Permission denied" in str(error) else "it cannot be reached"
    )
