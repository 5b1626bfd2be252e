"""Holding a request until a person has decided on it."""

import asyncio
import re
from collections.abc import Hashable
from functools import partial

from midwatch.gateway.decision_log import DecisionLog, Flow
from midwatch.gateway.live_policy import GateKind, GatewayStore, refusal_for
from midwatch.gateway.messages import Refusal, Response
from midwatch.model.errors import MidwatchError
from midwatch.model.task import Policy
from midwatch.threads import in_thread

_SENSITIVE = re.compile("sig|token|key|secret|pass|auth|code|cred", re.IGNORECASE)
_LONG_VALUE = 40


def shown_query(query: str) -> str:
    """Hide credentials in a query. The reviewer must see `?id=7`, but the gate is stored."""
    return "&".join(map(_shown_parameter, query.split("&")))


def _shown_parameter(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    # A value may itself be an address with a query.
    if equals and (len(value) >= _LONG_VALUE or _SENSITIVE.search(parameter.rpartition("=")[0])):
        return f"{name}=..."
    return parameter


class Gates:
    def __init__(self, install: Policy, store: GatewayStore, decisions: DecisionLog) -> None:
        self.lock = asyncio.Lock()  # One open gate at a time.
        self.replies: dict[Hashable, Response] = {}  # For the retry after a client timeout.
        self._install = install
        self._store = store
        self._decisions = decisions

    @property
    def watches_installs(self) -> bool:
        return self._install != "allow"

    async def pass_install(self, flow: Flow) -> None:
        """One answer covers the attempt, as one install is hundreds of requests."""
        if self._install == "ask":
            async with self.lock:
                if self._install == "ask":
                    allowed = await self._ask("install", self._decisions.label(flow.call))
                    self._install = "allow" if allowed else "deny"
        flow.gate = "install"
        if self._install == "deny":
            raise Refusal(
                403,
                "install_gate",
                "Midwatch's install gate denied this package download; set `gates.install` to "
                "allow, or build the package into an image.",
            )

    async def pass_request(self, flow: Flow, query: bytes = b"") -> None:
        """The caller must hold `lock`."""
        detail = self._decisions.label(flow.call)
        if query:
            detail += "?" + self._decisions.safe(shown_query(query.decode("latin-1")))
        if flow.in_body:
            detail += f", whose body matches {flow.in_body[0].body.pattern.decode()}"
        flow.gate = "request"
        if not await self._ask("request", detail):
            raise Refusal(403, "gate_denied", "This request needs approval, which was not given.")

    async def pass_tool_call(self, flow: Flow, question: str) -> None:
        """The caller must hold `lock`."""
        flow.gate = "mcp"
        if not await self._ask("mcp", question):
            raise Refusal(403, "gate_denied", "This tool call needs approval, which was not given.")

    async def allows_unlisted(self, flow: Flow) -> bool:
        """The caller must hold `lock`."""
        return await self._ask("unlisted", self._decisions.label(flow.call))

    async def _ask(self, kind: GateKind, detail: str) -> bool:
        answer = in_thread(partial(self._store.pass_gate, kind, detail))  # It may take hours.
        try:
            return await asyncio.wrap_future(answer)
        except MidwatchError as error:
            raise refusal_for(error) from None
