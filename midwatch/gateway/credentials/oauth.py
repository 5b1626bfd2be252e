"""The refresh-token grant. The job's client makes it as ever, and gets placeholders back."""

import asyncio
import json
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

from midwatch.gateway.credentials.decoding import uncompressed
from midwatch.gateway.credentials.swap import KEY_HEADERS, OutgoingRequest
from midwatch.gateway.credentials.vault import Holdings, Vault
from midwatch.gateway.messages import Body, Refusal, Response, Send
from midwatch.model.llm.calls import Document, parse
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Place
from midwatch.model.secrets.values import oauth_grant
from midwatch.model.units import KiB

_LARGEST_REPLY = 64 * KiB
_PATIENCE = 30  # Seconds that a token endpoint gets.
_RETRY_PAUSE = 0.1
# Whatever else a reply holds, an ID token for one, may be a credential as well.
_OPEN_FIELDS = {
    "token_type",
    "expires_in",
    "expires_at",
    "scope",
    "instance_url",
    "api_domain",
    "ok",
}


def is_refresh(draft: OutgoingRequest, body: bytes, grant: Grant) -> bool:
    """Whether the request is this secret's grant, at its own token endpoint."""
    request, url = draft.request, oauth_grant(grant.secret.value).token_url
    if url and (request.destination.host, request.path) != (url.hostname, url.path or "/"):
        return False
    fields = _fields(body)
    asked = request.method, fields.get("grant_type"), fields.get("refresh_token")
    return asked == ("POST", "refresh_token", grant.placeholder)


def swap_access_token(draft: OutgoingRequest, grant: Grant) -> None:
    if real := grant.secret.access_token:
        draft.swap_headers(grant.access_token, real, KEY_HEADERS)
        draft.swap_target(grant.access_token, real, [Place.QUERY])


async def refresh(
    draft: OutgoingRequest, body: bytes, name: str, holdings: Holdings, vault: Vault, send: Send
) -> Response:
    """One at a time across all hosts: a provider that sees a rotated token again revokes it all."""
    while not await asyncio.to_thread(vault.begin_refresh, name, 2 * _PATIENCE):
        await asyncio.sleep(_RETRY_PAUSE)
    grant = holdings.grants[name]
    tokens: Document = {}
    try:
        await holdings.freshen(at_once=True)
        grant = holdings.grants[name]
        if holdings.withdrawn(name) or not grant.secret.bound_to(draft.request.destination):
            raise Refusal(403, "secret_revoked", f"{name} was withdrawn; start a new run.")
        response, tokens = await _ask(draft, body, grant, send)
    finally:
        new = (tokens.get(field) for field in ("refresh_token", "access_token"))
        await asyncio.to_thread(vault.end_refresh, grant, *(_token(value) for value in new))
    await holdings.freshen(at_once=True)
    if not (tokens.keys() & {"access_token", "refresh_token"}):
        return response
    shown = {key: value for key, value in tokens.items() if key in _OPEN_FIELDS}
    shown["access_token"] = grant.access_token
    if "refresh_token" in tokens:
        shown["refresh_token"] = grant.placeholder
    return replace(response, body=Body(_like(response.body.whole or b"", shown)))


async def _ask(
    draft: OutgoingRequest, body: bytes, grant: Grant, send: Send
) -> tuple[Response, Document]:
    real = oauth_grant(grant.secret.value)
    fields = _fields(body) | {"refresh_token": real.refresh_token}
    if real.client_secret:
        draft.swap_headers(grant.client_secret, real.client_secret, KEY_HEADERS)
        if fields.get("client_secret") == grant.client_secret:
            fields["client_secret"] = real.client_secret
    draft.request.body = Body(_like(body, fields))
    try:
        async with asyncio.timeout(_PATIENCE):
            response = await send(draft.request)
            try:
                response = uncompressed(response)
                content = await _read(response.body)
            finally:
                await response.aclose()
    except TimeoutError:
        raise Refusal(504, "upstream", "The token endpoint does not answer; try again.") from None
    tokens = _fields(content)
    if response.status < 400 and not (_token(tokens.get("access_token")) or "error" in tokens):
        raise _unreadable()
    return Response(response.status, response.headers, Body(content)), tokens


async def _read(body: Body) -> bytes:
    content = b""
    async for piece in body:
        if len(content := content + piece) > _LARGEST_REPLY:
            raise _unreadable()
    return content


def _fields(body: bytes) -> Document:
    return parse(body) or dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def _like(original: bytes, fields: Document) -> bytes:
    return (json.dumps(fields) if parse(original) else urlencode(fields)).encode()


def _token(value: object) -> str | None:
    return value if isinstance(value, str) and value and value.isprintable() else None


def _unreadable() -> Refusal:
    return Refusal(
        502,
        "reply_unreadable",
        "The token endpoint's reply is not an OAuth token response, so it is kept from the job; "
        "check the secret's token_uri.",
    )
