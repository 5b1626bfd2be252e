"""Builds a Docker image, and reports a failed build as a one-sentence error."""

import io
import tarfile
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from docker import APIClient
from docker.errors import APIError

from midwatch.model import errors
from midwatch.sandbox import bootstrap

Say = Callable[[str], object]


def quiet(_: str) -> None:
    pass


def from_files(api: APIClient, what: str, files: dict[str, bytes], base: str, tag: str) -> str:
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    context.seek(0)
    return from_source(
        api, what, quiet, {"BASE": base}, fileobj=context, custom_context=True, tag=tag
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
    for event in events:
        if "error" in event:
            raise failed(" ".join(last or [event["error"]]))
        built = event.get("aux", {}).get("ID", built)
        for line in filter(str.strip, event.get("stream", "").splitlines()):
            say(line)
            if line.startswith("Step "):
                last.clear()
            elif not line.startswith((" --->", "Removing intermediate")):
                last.append(line)
    return built
