"""Sandbox images, as the API and the CLI show them."""

from typing_extensions import TypedDict


class HostImage(TypedDict):
    """An image that tasks can use on one host. Until it is built, it has only a name."""

    name: str
    host: str
    id: str | None  # As in the record of a run.
    size: int | None
    built_at: str | None
