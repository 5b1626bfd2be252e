"""The OAuth refresh-token grant. The job's client sends it as usual and gets placeholders."""

import asyncio
from dataclasses import replace

from midwatch.gateway.credentials.swap import KEY_HEADERS, OutgoingRequest
from midwatch.gateway.credentials.token_documents import (
    PUBLIC_FIELDS,
    TIMEOUT,
    as_token,
    encode_like,
    fetch,
    fields_of,
    unreadable,
)
from midwatch.gateway.credentials.vault import SecretCache, Vault
from midwatch.gateway.messages import Body, Refusal, Response, Send
from midwatch.model.llm.calls import Document
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Place
from midwatch.model.secrets.values import oauth_grant
from midwatch.model.units import KiB

_MAX_REPLY_SIZE = 64 * KiB
_RETRY_PAUSE = 0.1


def is_refresh(outgoing: OutgoingRequest, body: bytes, grant: Grant) -> bool:
    """Whether the request is this secret's grant, at its own token endpoint."""
    request, url = outgoing.request, oauth_grant(grant.secret.value).token_url
    if url and (request.destination.host, request.path) != (url.hostname, url.path or "/"):
        return False
    fields = fields_of(body)
    asked = request.method, fields.get("grant_type"), fields.get("refresh_token")
    return asked == ("POST", "refresh_token", grant.placeholder)


def swap_access_token(outgoing: OutgoingRequest, grant: Grant) -> None:
    if real := grant.secret.access_token:
        outgoing.swap_headers(grant.access_token, real, KEY_HEADERS)
        outgoing.swap_target(grant.access_token, real, [Place.QUERY])


async def refresh(
    outgoing: OutgoingRequest, body: bytes, name: str, cache: SecretCache, vault: Vault, send: Send
) -> Response:
    """Refresh under a database lock: a provider revokes the grant if a rotated token is reused."""
    while not await asyncio.to_thread(vault.begin_refresh, name, 2 * TIMEOUT):
        await asyncio.sleep(_RETRY_PAUSE)
    grant = cache.grants[name]
    tokens: Document = {}
    try:
        await cache.reload(force=True)
        grant = cache.grants[name]
        if cache.withdrawn(name) or not grant.secret.bound_to(outgoing.request.destination):
            raise Refusal(403, "secret_revoked", f"{name} was withdrawn; start a new run.")
        response, tokens = await _request_tokens(outgoing, body, grant, send)
    finally:
        new = (tokens.get(field) for field in ("refresh_token", "access_token"))
        await asyncio.to_thread(vault.end_refresh, grant, *(as_token(value) for value in new))
    await cache.reload(force=True)
    if not (tokens.keys() & {"access_token", "refresh_token"}):
        return response
    shown = {key: value for key, value in tokens.items() if key in PUBLIC_FIELDS}
    shown["access_token"] = grant.access_token
    if "refresh_token" in tokens:
        shown["refresh_token"] = grant.placeholder
    return replace(response, body=Body(encode_like(response.body.whole or b"", shown)))


async def _request_tokens(
    outgoing: OutgoingRequest, body: bytes, grant: Grant, send: Send
) -> tuple[Response, Document]:
    real = oauth_grant(grant.secret.value)
    fields = fields_of(body) | {"refresh_token": real.refresh_token}
    if real.client_secret:
        outgoing.swap_headers(grant.client_secret, real.client_secret, KEY_HEADERS)
        if fields.get("client_secret") == grant.client_secret:
            fields["client_secret"] = real.client_secret
    outgoing.request.body = Body(encode_like(body, fields))
    response = await fetch(outgoing.request, send, _MAX_REPLY_SIZE)
    tokens = fields_of(response.body.whole or b"")
    if response.status < 400 and not (as_token(tokens.get("access_token")) or "error" in tokens):
        raise unreadable()
    return response, tokens
