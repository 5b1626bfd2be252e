"""Signs again, with the real key, a JWT that the job signed with its dummy key.

An access token in the reply reaches the job encrypted under the real key. So the gateway stores
nothing, the token outlives a restart of the worker, and setting another key withdraws it.
"""

import asyncio
import hashlib
import json
import re
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import jwt
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from midwatch.gateway.credentials import token_documents as documents
from midwatch.gateway.credentials.scrubber import spellings
from midwatch.gateway.credentials.swap import KEY_HEADERS, OutgoingRequest
from midwatch.gateway.credentials.vault import SecretCache
from midwatch.gateway.messages import Body, Refusal, Request, Response, Send
from midwatch.model.llm.calls import Document, parse
from midwatch.model.secrets import rsa_keys
from midwatch.model.secrets.claims import objection
from midwatch.model.secrets.key_patterns import known_prefix
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.values import signing_key
from midwatch.model.units import KiB, MiB

_ALGORITHM = "RS256"
_MAX_FORM_SIZE, _MAX_REPLY_SIZE = 16 * KiB, 8 * MiB
_TOKEN_FIELDS = ("access_token", "token")  # OAuth's, and GitHub's.
_GITHUB_FIELDS = {"permissions", "repository_selection", "repositories", "single_file_paths"}
# These can return new keys, tokens and signatures.
_GOOGLE_IAM = re.compile(r"(?:[\w-]+-)?(?:iam|iamcredentials|sts)\.(?:[\w.-]+\.)?googleapis\.com")


class JobJwt(NamedTuple):
    """A JWT in a request, whose signature the grant's dummy key made."""

    grant: Grant
    text: str
    claims: Document
    is_assertion: bool  # It is in the body, to be exchanged for a token. Otherwise it is a bearer.


def find(request: Request, grants: list[Grant]) -> JobJwt | None:
    body, assertion = request.body.whole or b"", None
    if len(body) <= _MAX_FORM_SIZE and b"assertion" in body:
        assertion = documents.as_token(documents.fields_of(body).get("assertion"))
    bearer = (request.header(b"authorization") or b"").decode("latin-1").rpartition(" ")[2]
    for text, is_assertion in ((assertion or "", True), (bearer, False)):
        if not (text.startswith("eyJ") and text.isascii()):
            continue
        for grant in grants:
            key = rsa_keys.load(grant.secret.dummy_key, checked=True).public_key()
            try:
                payload = jwt.PyJWS().decode(text, key, [_ALGORITHM])
            except jwt.PyJWTError:
                continue
            return JobJwt(grant, text, parse(payload) or {}, is_assertion)
    return None


async def sign(outgoing: OutgoingRequest, found: JobJwt, now: datetime) -> None:
    """The real JWT goes only where the job's was: into `assertion` or `Authorization`."""
    request, secret = outgoing.request, found.grant.secret
    key, why = signing_key(secret.value), objection(secret, found.claims, now)
    if found.is_assertion and (url := key.token_url):
        endpoint = "POST", url.hostname, url.path or "/"
        if (request.method, request.destination.host, request.path) != endpoint:
            why = f"it is an assertion for another address; post it to {url.geturl()}"
    if request.header(b"upgrade"):  # The messages that follow could echo it unscrubbed.
        why = "it is in a WebSocket handshake; exchange it for a token first"
    if why:
        raise Refusal(403, "jwt_claims", f"{secret.name} does not sign this JWT, as {why}.")
    _check_route(request)
    key_id = key.account and key.account.get("private_key_id")
    real = await asyncio.to_thread(
        jwt.PyJWS().encode,
        json.dumps(found.claims).encode(),
        rsa_keys.load(key.pem, checked=True),
        _ALGORITHM,
        {"kid": key_id} if key_id else None,
    )
    outgoing.echoes |= spellings(real.rpartition(".")[2], found.text.rpartition(".")[2])
    if found.is_assertion:
        body = request.body.whole or b""
        fields = documents.fields_of(body) | {"assertion": real}
        request.body = Body(documents.encode_like(body, fields))
    else:
        outgoing.set_header(b"Authorization", f"Bearer {real}".encode())


async def exchange(request: Request, found: JobJwt, cache: SecretCache, send: Send) -> Response:
    """Send a request that was signed, and replace the token in its reply."""
    grant = found.grant
    if not found.is_assertion and signing_key(grant.secret.value).account:
        return await send(request)  # A self-signed JWT, on an ordinary call of Google's APIs.
    response = await documents.fetch(request, send, _MAX_REPLY_SIZE)
    fields = parse(response.body.whole or b"") or {}
    tokens = {name: t for name in _TOKEN_FIELDS if (t := documents.as_token(fields.get(name)))}
    if not tokens:
        wants_token = found.is_assertion or "access_tokens" in request.path.lower()
        if wants_token and response.status < 300:
            raise documents.unreadable()
        return response
    shown = {k: v for k, v in fields.items() if k in documents.PUBLIC_FIELDS | _GITHUB_FIELDS}
    for name, token in tokens.items():
        prefix = known_prefix(token)
        real = token.removeprefix(prefix)
        fake = grant.access_token + _cipher(grant).encrypt(real.encode(), None).hex()
        cache.scrub_token(grant.secret.name, real, fake)
        shown[name] = prefix + fake
    return replace(response, body=Body(json.dumps(shown).encode()))


def swap_token(outgoing: OutgoingRequest, grant: Grant, cache: SecretCache) -> bool:
    """Put in the real token for one that `exchange` gave the job."""
    found = re.search(
        rf"{grant.access_token}((?:[0-9a-f]{{2}})+)", outgoing.head().decode("latin-1")
    )
    if not found:
        return False
    _check_route(outgoing.request)
    try:
        real = _cipher(grant).decrypt(bytes.fromhex(found[1]), None).decode()
    except InvalidTag:
        message = f"This token was not issued for the present {grant.secret.name}; get a new one."
        raise Refusal(401, "secret_revoked", message) from None
    cache.scrub_token(grant.secret.name, real, found[0])
    outgoing.echoes |= spellings(real, found[0])  # The cache keeps only the latest tokens.
    return outgoing.swap_headers(found[0], real, KEY_HEADERS)


def _cipher(grant: Grant) -> AESSIV:
    pem = signing_key(grant.secret.value).pem
    return AESSIV(hashlib.sha512(b"midwatch token\0" + grant.seed + pem.encode()).digest())


def _check_route(request: Request) -> None:
    reads = request.method == "GET" and not request.header(b"x-http-method-override")
    if not reads and _GOOGLE_IAM.fullmatch(request.destination.host):
        raise Refusal(
            403,
            "secret_unfit",
            f"{request.destination.host} can return new credentials, so a job may only GET from "
            "it; store the key of the account that the job needs.",
        )
