"""Raw TCP, where a task allows it."""

import asyncio
import math
from functools import partial

from midwatch.gateway.client_connection import ClientConnection, splice
from midwatch.gateway.decision_log import Flow
from midwatch.gateway.dialling import Streams
from midwatch.gateway.messages import Refusal
from midwatch.gateway.session import AttemptSession
from midwatch.model.network.traffic import is_dns


async def tunnel(post: AttemptSession, link: ClientConnection, job: Streams, flow: Flow) -> None:
    destination = flow.call.destination
    opened: list[asyncio.StreamWriter] = []

    async def connect() -> Streams:
        await post.permit.clear(flow)
        reader, writer = await post.dialler.dial(destination)
        opened.append(writer)
        return reader, writer

    try:
        await _admit(post, link, flow)
        link.flow = flow
        link.allow(post.limits.idle_seconds)
        await post.permit.until_resumed()
        logged_in = await post.credentials.relay_tcp(
            destination,
            job,
            connect,
            revoked=post.permit.standing.revoked,
            used=flow.secrets,
            job_tls=partial(post.authority.context, destination.host),
            upstream_tls=post.dialler.tls,
        )
        job, server = logged_in or (job, await connect())
        await post.permit.clear(flow)  # Only now is it known which secrets the login used.
        post.journal.note(flow, None)
        await splice(post, link, job, server)
    except Refusal as refusal:
        await post.refuse(flow, refusal)
    finally:
        if link.flow:
            post.journal.note(flow, None, link.cut_for)
        for writer in opened:
            writer.close()
            asyncio.get_running_loop().call_later(0 if link.cut_for else 30, writer.transport.abort)


async def _admit(post: AttemptSession, link: ClientConnection, flow: Flow) -> None:
    await post.permit.refresh()
    if is_dns(flow.call, b"", {}):
        raise no_dns()
    if post.permit.decide(flow).action == "ask":
        link.deadline = math.inf
        async with post.gates.turn:
            await post.gates.pass_request(flow)


def no_dns() -> Refusal:
    return Refusal(
        403,
        "dns_over_https",
        "Midwatch refuses DNS over HTTPS, which could carry data to any host; use the system's "
        "resolver.",
    )
