"""`client.console`."""

from midwatch.client.connection import Namespace


class Console(Namespace):
    def link(self) -> str:
        """A URL that signs one browser in, if it is opened within ten minutes."""
        return str(self._call("POST", "console-links")["url"])
