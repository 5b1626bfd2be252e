"""Holding a request until a person has decided on it."""

import asyncio
import re
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Literal

from midwatch.gateway.decision_log import DecisionLog, Flow
from midwatch.gateway.live_policy import GatewayStore, unrecorded
from midwatch.gateway.messages import Refusal, Response
from midwatch.model.errors import MidwatchError
from midwatch.model.task import Policy

_DELICATE = re.compile("sig|token|key|secret|pass|auth|code|cred", re.IGNORECASE)
_LONG_VALUE = 40


def shown_query(query: str) -> str:
    """The person must see `?id=7`, but a gate is stored, and so must not hold a signature."""
    return "&".join(map(_shown_parameter, query.split("&")))


def _shown_parameter(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    # A value may itself be an address with a query.
    if equals and (len(value) >= _LONG_VALUE or _DELICATE.search(parameter.rpartition("=")[0])):
        return f"{name}=..."
    return parameter


class Gates:
    def __init__(self, install: Policy, keeper: GatewayStore, journal: DecisionLog) -> None:
        self.turn = asyncio.Lock()  # One question at a time.
        self.kept: dict[Hashable, Response] = {}  # Replies for clients that stopped waiting.
        self._install = install
        self._keeper = keeper
        self._journal = journal

    @property
    def watches_installs(self) -> bool:
        return self._install != "allow"

    async def pass_install(self, flow: Flow) -> None:
        """One answer covers the attempt, as one install is hundreds of requests."""
        if self._install == "ask":
            async with self.turn:
                if self._install == "ask":
                    allowed = await self._ask("install", self._journal.label(flow.call))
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
        """Call it while holding `turn`."""
        detail = self._journal.label(flow.call)
        if query:
            detail += "?" + self._journal.safe(shown_query(query.decode("latin-1")))
        if flow.in_body:
            detail += f", whose body matches {flow.in_body[0].body.pattern.decode()}"
        flow.gate = "request"
        if not await self._ask("request", detail):
            raise Refusal(403, "gate_denied", "This request had to be approved, and was not.")

    async def _ask(self, kind: Literal["request", "install"], detail: str) -> bool:
        answer: Future[bool] = Future()
        answer.set_running_or_notify_cancel()

        def wait() -> None:
            try:
                answer.set_result(self._keeper.pass_gate(kind, detail))
            except Exception as error:
                answer.set_exception(error)

        # Hours may pass. A thread from a pool would be missed there, and hold up the worker's exit.
        threading.Thread(target=wait, name="gate", daemon=True).start()
        try:
            return await asyncio.wrap_future(answer)
        except MidwatchError as error:
            raise unrecorded(error) from None
