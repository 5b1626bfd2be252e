"""Commands: the sandbox images."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from midwatch.cli.framework import Invocation, command, group, local_time, say, table
from midwatch.model.errors import Unavailable
from midwatch.model.units import rounded_size

if TYPE_CHECKING:
    from midwatch.settings import Settings

_COLUMNS = ("name", "id", "size", "built")

app = typer.Typer()
images = group(app, "image", "The sandbox images.", example="midwatch image ls")


@command(images, example="midwatch image build pandas ./images/pandas")
def build(
    cli: Invocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What a task's `image` calls it.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Holds the Dockerfile.")],
) -> None:
    """Add or replace an image, from a Dockerfile that starts `FROM midwatch-base`."""
    from midwatch.sandbox import image

    built = image.build(_settings(), name, folder, say)
    cli.show(built, lambda _: [f"Built {name}; a task uses it with `image: {name}`."])


@command(images, example="midwatch image update")
def update(
    cli: Invocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="default or browser.")] = "default",
) -> None:
    """Move this host's jobs to the built-in image of this version of Midwatch."""
    from midwatch.sandbox import image

    built = image.update(_settings(), name, say)
    cli.show(built, lambda _: [f"The built-in image {name} is up to date."])


@command(images, example="midwatch image ls")
def ls(
    cli: Invocation,
    all_hosts: Annotated[
        bool, typer.Option("--all-hosts", help="Ask the server, as a remote client always does.")
    ] = False,
) -> None:
    """List the images that tasks can run in."""
    if not all_hosts and (settings := _local_settings()):
        from midwatch.sandbox import image

        cli.show(image.described(settings), lambda found: table(_COLUMNS, map(_row, found)))
    else:
        cli.show(
            cli.client.images.list(),
            lambda found: table([*_COLUMNS, "host"], ([*_row(i), i["host"]] for i in found)),
        )


def _row(image: Mapping[str, Any]) -> list[str | None]:
    if not image["id"]:
        return [image["name"], None, None, "on first use"]
    size, built = rounded_size(image["size"]), local_time(image["built_at"])
    return [image["name"], image["id"][:19], size, built]


def _settings() -> "Settings":
    if settings := _local_settings():
        return settings
    raise Unavailable(
        "No stack is running here; run `midwatch up`, or set MIDWATCH_DOCKER_HOST to the "
        "dockerd of this host's worker."
    )


def _local_settings() -> "Settings | None":
    """The settings of this host's worker. If the stack is running, its dockerd is used."""
    from midwatch.settings import load_settings
    from midwatch.stack import state

    settings = load_settings()
    if running := state.current(settings.home):
        return settings.model_copy(update={"docker_host": running["docker_host"]})
    return settings if "docker_host" in settings.model_fields_set else None
