"""`client.channels`: where notifications go."""

from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.notifications import ChannelInfo


class Channels(Namespace):
    def add(self, name: str, url: str) -> ChannelInfo:
        """Add a channel, or replace its Apprise URL. The URL is never shown again."""
        path = self._connection.path("channels", name)
        return cast(ChannelInfo, self._connection.call("PUT", path, json={"url": url}))

    def list(self) -> list[ChannelInfo]:
        return list(self._connection.pages(self._connection.path("channels")))

    def remove(self, name: str) -> None:
        self._connection.call("DELETE", self._connection.path("channels", name))

    def test(self, name: str) -> ChannelInfo:
        """Send a message now. Raises `Conflict`, with the cause, if it does not arrive."""
        path = self._connection.path("channels", name, "test")
        return cast(ChannelInfo, self._connection.call("POST", path))
