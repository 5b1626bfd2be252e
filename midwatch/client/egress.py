"""`client.egress`: the requests that the gateway denied."""

from typing import TYPE_CHECKING

from midwatch.client.connection import Namespace

if TYPE_CHECKING:
    from midwatch.model.network.egress_log import Denial


class Egress(Namespace):
    def denials(self, run_id: str) -> "list[Denial]":
        """Each kind of request that the run was denied, with the `allow` line that it lacks."""
        path = self._connection.path("runs", run_id, "denials")
        found: list[Denial] = self._connection.call("GET", path)
        return found
