"""`client.images`: the sandbox images that tasks can use."""

from typing import TYPE_CHECKING

from midwatch.client.connection import Namespace

if TYPE_CHECKING:
    from midwatch.model.images import HostImage


class Images(Namespace):
    def list(self) -> "list[HostImage]":
        """Each image of each live host."""
        return [*self._pages("images")]
