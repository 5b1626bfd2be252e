"""The requests and replies of token endpoints, which are JSON or forms."""

import asyncio
import json
from urllib.parse import parse_qsl, urlencode

from midwatch.gateway.credentials.decoding import uncompressed
from midwatch.gateway.messages import Body, Refusal, Request, Response, Send
from midwatch.model.llm.calls import Document, parse

TIMEOUT = 30  # Seconds.
# Only these fields of a token response reach the job. Any other may be a credential.
PUBLIC_FIELDS = frozenset(
    {"token_type", "expires_in", "expires_at", "scope", "instance_url", "api_domain", "ok"}
)


async def fetch(request: Request, send: Send, limit: int) -> Response:
    """The reply, whole and uncompressed."""
    try:
        async with asyncio.timeout(TIMEOUT):
            response = await send(request)
            try:
                response = uncompressed(response)
                if (content := await response.body.take(limit)) is None:
                    raise unreadable()
            finally:
                await response.aclose()
    except TimeoutError:
        raise Refusal(504, "upstream", "The token endpoint does not answer; try again.") from None
    return Response(response.status, response.headers, Body(content))


def fields_of(body: bytes) -> Document:
    return parse(body) or dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def encode_like(original: bytes, fields: Document) -> bytes:
    return (json.dumps(fields) if parse(original) else urlencode(fields)).encode()


def as_token(value: object) -> str | None:
    return value if isinstance(value, str) and value and value.isprintable() else None


def unreadable() -> Refusal:
    return Refusal(
        502,
        "reply_unreadable",
        "The token endpoint's reply is not an OAuth token response, so it is withheld; "
        "check the secret's token_uri.",
    )
