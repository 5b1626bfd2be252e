"""`client.egress`: the requests that the gateway denied."""

from typing import TYPE_CHECKING

from midwatch.client.connection import Namespace

if TYPE_CHECKING:
    from midwatch.model.network.egress_log import Denial


class Egress(Namespace):
    def denials(self, run_id: str) -> "list[Denial]":
        """Each kind of request that the run was denied, with the `allow` line that it lacks."""
        found: list[Denial] = self._call("GET", "runs", run_id, "denials")
        return found
