"""`try --learn`: holds a request that no rule allows until a person has decided on it."""

import math

from midwatch.gateway.client_connection import ClientConnection
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.session import AttemptSession


async def ask_if_unlisted(session: AttemptSession, client: ClientConnection, flow: Flow) -> None:
    """One answer covers that method on that host. `deny`, `narrow` and the leak check hold."""
    if session.live_policy.policy.learned is None:
        return
    live_policy, origin = session.live_policy, str(flow.call.destination)

    def is_unlisted() -> bool:
        return live_policy.policy.decide(flow.call, flow.in_body).reason == "not_allowed"

    # Do not ask about a host name that contains a secret: the gate could not show it.
    if session.decisions.safe(origin) != origin or not is_unlisted():
        return
    client.deadline = math.inf
    async with session.gates.lock:
        if is_unlisted() and await session.gates.allows_unlisted(flow):
            live_policy.policy = live_policy.policy.having_learned(flow.call)
    await live_policy.refresh(0)
    client.set_timeout(session.limits.idle_seconds)
