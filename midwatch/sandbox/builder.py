"""Builds a Docker image, and reports a failed build as a one-sentence error."""

import hashlib
import io
import tarfile
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound

from midwatch.model import errors
from midwatch.sandbox import bootstrap

Say = Callable[[str], object]

_RETRY_SECONDS = 60  # A build that failed is not tried again sooner.
_locks: dict[str, threading.Lock] = {}
_failures: dict[str, tuple[float, str]] = {}


def quiet(_: str) -> None:
    pass


def id_of(api: APIClient, reference: str) -> str | None:
    try:
        return str(api.inspect_image(reference)["Id"])  # type: ignore[no-untyped-call]
    except NotFound:
        return None


def tag(api: APIClient, image: str, reference: str) -> None:
    repository, _, name = reference.partition(":")
    api.tag(image, repository, name)


def digest(files: dict[str, bytes], base: str) -> str:
    inputs = hashlib.sha256(base.encode())
    for name, content in sorted(files.items()):
        inputs.update(b"\0%s\0%d\0%s" % (name.encode(), len(content), content))
    return inputs.hexdigest()[:16]


def once(api: APIClient, tag: str, build: Callable[[], str]) -> str:
    """The id of the image with this tag. Callers that find none share one build and its result."""
    if found := id_of(api, tag):
        return found
    with _locks.setdefault(tag, threading.Lock()):
        if found := id_of(api, tag):
            return found
        retry_at, message = _failures.get(tag, (0, ""))
        if time.monotonic() < retry_at:
            raise errors.Invalid(message)
        try:
            return build()
        except errors.Invalid as error:
            _failures[tag] = time.monotonic() + _RETRY_SECONDS, str(error)
            raise


@contextmanager
def context(files: dict[str, bytes]) -> Iterator[tarfile.TarFile]:
    """A build context with these files, to which the caller may add."""
    with tempfile.TemporaryFile() as file, tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        yield archive


def from_context(
    api: APIClient, what: str, archive: tarfile.TarFile, arguments: dict[str, str], tag: str
) -> str:
    archive.close()
    archive.fileobj.seek(0)
    return from_source(
        api, what, quiet, arguments, fileobj=archive.fileobj, custom_context=True, tag=tag
    )


def from_source(
    api: APIClient, what: str, say: Say, arguments: dict[str, str] | None = None, **source: Any
) -> str:
    def failed(cause: str) -> errors.Invalid:
        cause = " ".join(cause.split())[-300:]
        return errors.Invalid(f"{what} did not build ({cause}); correct that and try again.")

    arguments = bootstrap.proxies() | (arguments or {})
    try:
        # On the host's network, since the private dockerd has no bridge.
        events = api.build(
            **source, buildargs=arguments, network_mode="host", forcerm=True, rm=True, decode=True
        )
        return _follow(events, say, failed)
    except APIError as error:
        if error.is_client_error():  # A Dockerfile that does not parse.
            raise failed(str(error.explanation)) from None
        raise


def _follow(events: Iterable[dict[str, Any]], say: Say, failed: Callable[[str], Exception]) -> str:
    built, last = "", deque[str](maxlen=2)
    error = None
    for event in events:  # To the end, which frees the connection.
        error = event.get("error", error)
        built = event.get("aux", {}).get("ID", built)
        for line in filter(str.strip, event.get("stream", "").splitlines()):
            say(line)
            if line.startswith("Step "):
                last.clear()
            elif not line.startswith((" --->", "Removing intermediate")):
                last.append(line)
    if error:
        raise failed(" ".join(last or [error]))
    return built
