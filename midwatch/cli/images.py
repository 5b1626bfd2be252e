"""Commands: the operator's own sandbox images, on this host."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from midwatch.cli.framework import Invocation, command, group, local_time, say, table
from midwatch.model.errors import Unavailable

if TYPE_CHECKING:
    from midwatch.settings import Settings

app = typer.Typer()
images = group(app, "image", "This host's sandbox images.", example="midwatch image ls")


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


@command(images, example="midwatch image ls")
def ls(cli: Invocation) -> None:
    """List the images that tasks can run in."""
    from midwatch.model.units import rounded_size
    from midwatch.sandbox import image

    cli.show(
        image.described(_settings()),
        lambda found: table(
            ["name", "id", "size", "built"],
            [
                (i["name"], i["id"][:19], rounded_size(i["size"]), local_time(i["built_at"]))
                for i in found
            ],
        ),
    )


def _settings() -> "Settings":
    """The settings of this host's worker. If the stack is running, its dockerd is used."""
    from midwatch.settings import load_settings
    from midwatch.stack import state

    settings = load_settings()
    if running := state.current(settings.home):
        return settings.model_copy(update={"docker_host": running["docker_host"]})
    if "docker_host" not in settings.model_fields_set:
        raise Unavailable(
            "No stack is running here; run `midwatch up`, or set MIDWATCH_DOCKER_HOST to the "
            "dockerd of this host's worker."
        )
    return settings
