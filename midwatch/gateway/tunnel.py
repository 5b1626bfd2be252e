"""Raw TCP, where a task allows it."""

import asyncio
import math
from functools import partial

from midwatch.gateway.client_connection import ClientConnection, splice
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.dialer import Streams
from midwatch.gateway.learning import ask_if_unlisted
from midwatch.gateway.messages import Refusal
from midwatch.gateway.session import AttemptSession
from midwatch.model.network.traffic import is_dns


async def tunnel(
    session: AttemptSession, client: ClientConnection, job: Streams, flow: Flow
) -> None:
    destination = flow.call.destination
    opened: list[asyncio.StreamWriter] = []

    async def connect() -> Streams:
        await session.live_policy.authorize(flow)
        reader, writer = await session.dialer.dial(destination)
        opened.append(writer)
        return reader, writer

    async def authorize() -> None:
        await session.live_policy.until_resumed()
        await session.live_policy.authorize(flow)

    try:
        await _check_policy(session, client, flow)
        client.flow = flow
        client.set_timeout(session.limits.idle_seconds)
        await session.live_policy.until_resumed()
        credentials, scrub = session.credentials, None
        await credentials.pass_raw(destination)
        job_tls = partial(session.authority.context, destination.host)
        if database := await credentials.relay_tcp(
            destination,
            job,
            connect,
            revoked=session.live_policy.state.revoked,
            used=flow.secrets,
            job_tls=job_tls,
            upstream_tls=session.dialer.tls,
        ):
            job, server = database
        elif mail := await credentials.relay_mail(
            destination,
            job,
            connect,
            authorize=authorize,
            used=flow.secrets,
            job_tls=job_tls,
            upstream_tls=session.dialer.tls,
        ):
            server, scrub = mail
        else:
            server = await connect()
        # Authorize again, now that the flow lists the secrets that the login used.
        await session.live_policy.authorize(flow)
        session.decisions.record(flow, None)
        policy = session.live_policy.policy
        watch = None if flow.secrets else await credentials.watch_tcp(destination, policy)
        await splice(session, client, job, server, scrub, watch)
    except Refusal as refusal:
        await session.refuse(flow, refusal)
    finally:
        if client.flow:
            session.decisions.record(flow, None, client.refusal)
        for writer in opened:
            writer.close()
            asyncio.get_running_loop().call_later(
                0 if client.refusal else 30, writer.transport.abort
            )


async def _check_policy(session: AttemptSession, client: ClientConnection, flow: Flow) -> None:
    await session.live_policy.refresh()
    if is_dns(flow.call, b"", {}):
        raise no_dns()
    await ask_if_unlisted(session, client, flow)
    if session.live_policy.decide(flow).action == "ask":
        client.deadline = math.inf
        async with session.gates.lock:
            await session.gates.pass_request(flow)


def no_dns() -> Refusal:
    return Refusal(
        403,
        "dns_over_https",
        "Midwatch refuses DNS over HTTPS, which could carry data to any host; use the system's "
        "resolver.",
    )
