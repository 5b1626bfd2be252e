"""Signs requests (AWS SigV4, webhook HMAC) with secrets that are never sent themselves."""

import hashlib
import hmac
import re
from base64 import b64encode
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from midwatch.gateway.credentials.swap import OutgoingRequest
from midwatch.gateway.messages import Body, Destination, Refusal
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.values import AwsKey, aws_key
from midwatch.model.units import KiB

_SCOPE = r"[^/]+/(?P<scope>\d{8}/(?P<region>[\w-]*)/(?P<service>[\w.-]+)/aws4_request)"
_AUTHORIZATION = re.compile(
    rf"AWS4-HMAC-SHA256 +Credential={_SCOPE}, *SignedHeaders=(?P<signed>[^, ]+), *Signature=\w+"
)
# Exact, as anyone can have a name such as `s3-mine-1.eu-west-1.elb.amazonaws.com`.
_S3_HOST = re.compile(
    r"(?:.+\.)?s3(?:-accelerate|-accesspoint|-external-1)?(?:-fips)?(?:\.dualstack)?"
    r"(?:[.-][a-z]{2}(?:-[a-z]+){1,2}-\d)?\.amazonaws\.com(?:\.cn)?"
)
_CONTENT_HASH = "X-Amz-Content-SHA256"
_SESSION_TOKEN = "X-Amz-Security-Token"
# These answer with new credentials, which the job would then hold.
_MINTING_SERVICES = {"sts", "iam"}
_HARMLESS_ACTION = re.compile(r"GetCallerIdentity|List\w+|Get(?:User|Role|Group|Policy|Account)\w*")
_SPELLINGS: tuple[Callable[[bytes], bytes], ...] = (
    lambda digest: digest.hex().encode(),
    lambda digest: digest.hex().upper().encode(),
    b64encode,
)


def is_s3(destination: Destination) -> bool:
    return _S3_HOST.fullmatch(destination.host) is not None


async def sign_aws(outgoing: OutgoingRequest, grant: Grant) -> None:
    """Sign again what the client signed: the same headers, time, region and service."""
    request, key = outgoing.request, aws_key(grant.secret.value)
    path, _, query = request.target.decode("latin-1").partition("?")
    params = parse_qsl(query, keep_blank_values=True)
    in_link = dict(params)
    if signed := _AUTHORIZATION.fullmatch(_header(outgoing, "Authorization")):
        names, time = signed["signed"].split(";"), _header(outgoing, "X-Amz-Date")
        if key.session_token:
            outgoing.set_header(_SESSION_TOKEN.encode(), key.session_token.encode())
            names = sorted({*names, _SESSION_TOKEN.lower()})
        signature = await _aws_signature(outgoing, key, signed, time, path, params, names, None)
        value = (
            f"AWS4-HMAC-SHA256 Credential={key.id}/{signed['scope']}, "
            f"SignedHeaders={';'.join(names)}, Signature={signature}"
        )
        outgoing.set_header(b"Authorization", value.encode("latin-1"))
    elif signed := re.fullmatch(_SCOPE, in_link.get("X-Amz-Credential", "")):
        params = [p for p in params if p[0] not in ("X-Amz-Credential", "X-Amz-Signature")]
        params.append(("X-Amz-Credential", f"{key.id}/{signed['scope']}"))
        params += [(_SESSION_TOKEN, key.session_token)] if key.session_token else []
        names = in_link.get("X-Amz-SignedHeaders", "host").split(";")
        time = in_link.get("X-Amz-Date", "")
        unsigned = "UNSIGNED-PAYLOAD" if signed["service"] == "s3" else None
        signature = await _aws_signature(outgoing, key, signed, time, path, params, names, unsigned)
        query = urlencode([*params, ("X-Amz-Signature", signature)], quote_via=quote)
        request.target = f"{path}?{query}".encode("latin-1")
        # A server may echo its URL, and the link would work from anywhere.
        outgoing.echoes[signature.encode()] = b"0" * len(signature)
    else:
        raise _unsignable("is not signed with Signature Version 4; set the client to use that")


async def signatures(body: Body, grant: Grant) -> tuple[bytes, bytes]:
    """The HMAC of a spooled body under the placeholder, and under the real key."""
    algorithm = grant.secret.signature.hash
    macs = [
        hmac.new(k.encode(), digestmod=algorithm) for k in (grant.placeholder, grant.secret.value)
    ]
    async for piece in body:
        for mac in macs:
            mac.update(piece)
    return macs[0].digest(), macs[1].digest()


def resign(outgoing: OutgoingRequest, grant: Grant, fake: bytes, real: bytes) -> bool:
    """If the job signed with the placeholder, put in the real signature, encoded alike."""
    name = grant.secret.signature.header.encode()
    sent = outgoing.request.header(name.lower()) or b""
    for spell in _SPELLINGS:
        if spell(fake) in sent:
            outgoing.set_header(name, sent.replace(spell(fake), spell(real)))
            return True
    return False


def add_signature(outgoing: OutgoingRequest, grant: Grant, real: bytes) -> None:
    signature = grant.secret.signature
    name, mark = signature.header.encode(), grant.placeholder.encode()
    sent = outgoing.request.header(name.lower()) or b""
    before = sent.partition(mark)[0] if mark in sent else b""
    outgoing.set_header(name, (before or signature.prefix.encode()) + real.hex().encode())


async def _aws_signature(
    outgoing: OutgoingRequest,
    key: AwsKey,
    scope: re.Match[str],
    time: str,
    path: str,
    params: list[tuple[str, str]],
    names: list[str],
    content_hash: str | None,
) -> str:
    # Imported here because loading botocore takes a tenth of a second.
    from botocore.auth import S3SigV4Auth, SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = outgoing.request
    content_hash = _header(outgoing, _CONTENT_HASH) or content_hash or await _sha256(request.body)
    if content_hash.startswith("STREAMING-AWS4"):
        raise _unsignable("signs each chunk of its body; switch off chunked signing in the client")
    if scope["service"] in _MINTING_SERVICES:
        await _refuse_minting(outgoing, params)
    url = f"{request.destination}{path}"
    copy: Any = AWSRequest(
        request.method, url, params=params, headers={_CONTENT_HASH: content_hash}
    )
    copy.context["timestamp"] = time
    signed: Any = AWSRequest().headers
    chosen = set(names)
    for name, value in request.headers:
        if name.lower().decode() in chosen:
            signed[name.lower().decode()] = value.decode(errors="replace")
    kind = S3SigV4Auth if scope["service"].startswith("s3") else SigV4Auth
    signer = kind(Credentials(key.id, key.secret), scope["service"], scope["region"])
    signer.headers_to_sign = lambda _: signed  # The client's choice, not botocore's.
    return str(signer.signature(signer.string_to_sign(copy, signer.canonical_request(copy)), copy))


async def _refuse_minting(outgoing: OutgoingRequest, params: list[tuple[str, str]]) -> None:
    body = outgoing.request.body
    form = parse_qsl((await body.read(64 * KiB) or b"").decode("latin-1"))
    actions = [value for name, value in params + form if name.lower() == "action"]
    whole = body.whole is not None and (body.length or 0) <= 64 * KiB
    if not (whole and actions and all(map(_HARMLESS_ACTION.fullmatch, actions))):
        raise _unsignable("could give the job real credentials; store those as a secret instead")


async def _sha256(body: Body) -> str:
    await body.spool()
    digest = hashlib.sha256()
    async for piece in body:
        digest.update(piece)
    return digest.hexdigest()


def _header(outgoing: OutgoingRequest, name: str) -> str:
    return (outgoing.request.header(name.lower().encode()) or b"").decode("latin-1")


def _unsignable(why: str) -> Refusal:
    return Refusal(403, "secret_unfit", f"This AWS request {why}.")
