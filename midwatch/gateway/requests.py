"""Validates a parsed request head, and turns a refusal into an HTTP response."""

import json
from functools import lru_cache

from midwatch.gateway.messages import Body, Destination, Refusal, Response
from midwatch.gateway.wire import MAX_HEAD_SIZE, Head, Malformed, Oversized
from midwatch.model.errors import Invalid
from midwatch.model.network.hostnames import normal_host, split_port
from midwatch.model.network.rules import Call
from midwatch.model.network.urlpaths import read_path
from midwatch.model.units import format_size

# Many frameworks let these headers override the method.
_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")


def call_of(head: Head, destination: Destination) -> Call:
    methods = {head.method}
    for name in _OVERRIDES:
        if name in head.fields:
            names = head.fields[name].decode("latin-1").upper().split(",")
            methods.update(
                w.strip() if w.strip().isalpha() and len(w) < 16 else "?" for w in names[:4]
            )
    path = head.text.partition(b"?")[0] if head.text.startswith(b"/") else b"/"
    return Call(destination, frozenset(methods), read_path(path))


def check_head(head: Head, destination: Destination, tls_name: str | None) -> None:
    """Refuse a request that a server could interpret differently from the rules."""
    fields = head.fields
    if not head.text.startswith(b"/") or b"#" in head.text or head.version not in ("1.0", "1.1"):
        raise malformed(Malformed("The gateway is not an HTTP proxy, so the target must be a path"))
    coding = fields.get(b"transfer-encoding")
    if coding is not None and (coding.lower() != b"chunked" or head.version == "1.0"):
        raise malformed(Malformed("The only transfer coding is chunked"))
    if head.websocket and (head.method != "GET" or coding or head.length):
        raise malformed(Malformed("A WebSocket handshake is a GET with no body"))
    # A shared front end routes by these names, so they must be the one that was allowed.
    named = fields.get(b"host")
    host_fits = _same_host(named, destination) if named is not None else head.version == "1.0"
    if not host_fits or tls_name not in (None, destination.host):
        raise Refusal(
            403,
            "host_mismatch",
            f"This connection leads to {destination.authority}, but its Host header or TLS name "
            "says otherwise; use one name throughout.",
        )


@lru_cache(maxsize=256)
def _same_host(header: bytes, destination: Destination) -> bool:
    try:
        host, port = split_port(header.decode("ascii"))
        return normal_host(host) == destination.host and port in (None, destination.port)
    except (Invalid, UnicodeDecodeError):
        return False


def malformed(error: Malformed) -> Refusal:
    if isinstance(error, Oversized):
        limit = format_size(MAX_HEAD_SIZE)
        return Refusal(431, "malformed", f"The request's headers are over {limit}; send fewer.")
    return Refusal(
        400,
        "malformed",
        f"This request is malformed or ambiguous ({error}); send plain HTTP/1.1.",
    )


def error_of(refusal: Refusal) -> dict[str, str]:
    return {"type": "midwatch", "code": refusal.reason, "message": refusal.message}


def reply_to(refusal: Refusal, head: Head | None) -> Response:
    """Use JSON if the client does, in the error format that provider SDKs understand."""
    if refusal.reply:
        return refusal.reply
    fields = head.fields if head else {}
    if b"json" in fields.get(b"accept", b"") + fields.get(b"content-type", b""):
        kind, text = b"application/json", json.dumps({"error": error_of(refusal)})
    else:
        kind, text = b"text/plain; charset=utf-8", refusal.message
    headers = [(b"Content-Type", kind), (b"X-Midwatch-Refusal", refusal.reason.encode())]
    return Response(refusal.status, headers, Body(f"{text}\n".encode(errors="replace")))
