"""`client.gates`."""

from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.runs.run import GateView


class Gates(Namespace):
    def allow(self, gate: str) -> GateView:
        return self._decide(gate, "allow")

    def deny(self, gate: str) -> GateView:
        return self._decide(gate, "deny")

    def list(self) -> list[GateView]:
        """The gates that wait for a decision, oldest first."""
        return [*self._pages("gates")]

    def _decide(self, gate: str, decision: str) -> GateView:
        body = {"decision": decision}
        return cast(GateView, self._call("PUT", "gates", gate, "decision", json=body))
