"""`client.channels`: where notifications go."""

from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.notifications import ChannelInfo


class Channels(Namespace):
    def add(self, name: str, url: str) -> ChannelInfo:
        """Add a channel, or replace its Apprise URL. The URL is never shown again."""
        return cast(ChannelInfo, self._call("PUT", "channels", name, json={"url": url}))

    def list(self) -> list[ChannelInfo]:
        return list(self._pages("channels"))

    def remove(self, name: str) -> None:
        self._call("DELETE", "channels", name)

    def test(self, name: str) -> ChannelInfo:
        """Send a message now. Raises `Conflict`, with the cause, if it does not arrive."""
        return cast(ChannelInfo, self._call("POST", "channels", name, "test"))
