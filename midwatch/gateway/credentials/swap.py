"""Finds placeholders in a request, and puts the real values in their place.

Every request passes here, and on short bytes `find` takes half the time of `in`.
"""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from urllib.parse import quote

import re2

from midwatch.gateway.messages import Body, Refusal, Request
from midwatch.model.llm import calls, prompts
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Place
from midwatch.model.secrets.values import webhook_url

# In any other header a provider might store a key, or echo it in a form that is not scrubbed.
KEY_HEADERS = frozenset({b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key"})

# `re` would take quadratic time over `eyJeyJeyJ...`.
_JWT = re2.compile(r"eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


@dataclass(slots=True)
class OutgoingRequest:
    """The request that goes upstream. The original stays unchanged, for the audit log."""

    request: Request
    login: bytes  # What is inside a Basic Authorization header, if there is one.
    echoes: dict[bytes, bytes] = field(default_factory=dict)  # Extra pairs to scrub.

    @classmethod
    def of(cls, sent: Request) -> "OutgoingRequest":
        return cls(
            Request(
                sent.destination,
                sent.method,
                sent.target,
                sent.headers,
                sent.body,
                sent.path,
                sent.secrets_used,
            ),
            _basic(sent.header(b"authorization") or b""),
        )

    def head(self) -> bytes:
        """The target, decoded Basic login and header values, to search for placeholders."""
        values = [value for _, value in self.request.headers]
        return b"\n".join([self.request.target, self.login, *values])

    def set_header(self, name: bytes, value: bytes) -> None:
        others = [pair for pair in self.request.headers if pair[0].lower() != name.lower()]
        self.request.headers = [*others, (name, value)]

    def drop_headers(self, *names: bytes) -> None:
        self.request.headers = [p for p in self.request.headers if p[0].lower() not in names]

    def swap_headers(self, fake: str, real: str, only: frozenset[bytes] | None = None) -> bool:
        mark, before = fake.encode(), self.request.headers
        self.request.headers = after = [
            (name, value.replace(mark, _for_header(real)))
            if value.find(mark) >= 0 and (only is None or name.lower() in only)
            else (name, value)
            for name, value in before
        ]
        if self.login.find(mark) < 0:
            return after != before
        self.login = self.login.replace(mark, real.encode())
        encoded, sent = b64encode(self.login), self.request.header(b"authorization") or b""
        self.echoes[encoded] = self.echoes.get(sent[6:], sent[6:])
        self.set_header(b"Authorization", b"Basic " + encoded)
        return True

    def swap_target(self, fake: str, real: str, places: Iterable[Place]) -> bool:
        mark, before = fake.encode(), self.request.target
        if before.find(mark) < 0:
            return False
        path, question, query = before.partition(b"?")
        if Place.PATH in places:
            path = path.replace(mark, quote(real, safe=":@").encode())
        if Place.QUERY in places:
            query = query.replace(mark, quote(real, safe="").encode())
        self.request.target = path + question + query
        return self.request.target != before

    def swap_body(self, body: bytes, fake: str, real: str) -> bytes:
        """The new body. A value is escaped as the body's format needs, and kept out of prompts."""
        mark = fake.encode()
        if mark not in body:
            return body
        kind = (self.request.header(b"content-type") or b"").lower()
        if prompts.has_prompt_field(body):
            body = prompts.swap_outside(body, fake, real)
        elif b"json" in kind or calls.parse(body) is not None:
            body = body.replace(mark, json.dumps(real)[1:-1].encode())
        elif b"x-www-form-urlencoded" in kind:
            body = body.replace(mark, quote(real, safe="").encode())
        else:
            body = body.replace(mark, real.encode())
        self.request.body = Body(body)
        return body

    def swap_webhook(self, grant: Grant) -> bool:
        """Put in the webhook's real path and query, keeping any suffix such as `/fail`."""
        path, _, query = self.request.target.partition(b"?")
        _, found, rest = path.partition(b"/" + grant.placeholder.encode())
        if not found or rest[:1] not in (b"", b"/") or b".." in rest or b"%" in rest:
            return False
        url = webhook_url(grant.secret.value)
        real = (url.path.rstrip("/") if rest else url.path or "/").encode()
        query = b"&".join(filter(None, (url.query.encode(), query)))
        self.request.target = real + rest + (b"?" + query if query else b"")
        return True

    def swap_token(self, head: bytes, is_token: Callable[[str], bool], usable: list[Grant]) -> bool:
        """Accept the attempt's JWT as a placeholder, if the host has exactly one secret."""
        tokens = [token for token in set(_JWT.findall(head.decode("latin-1"))) if is_token(token)]
        if tokens and len(usable) != 1:
            raise Refusal(
                403,
                "token_as_key",
                f"The run's token works as a key only for a host with exactly one secret, and "
                f"{self.request.destination.host} has {len(usable)}; send the secret's variable.",
            )
        for token in tokens:
            self.swap_headers(token, usable[0].placeholder)
            self.swap_target(token, usable[0].placeholder, Place)
        return bool(tokens)


def _basic(value: bytes) -> bytes:
    if value[:6].lower() != b"basic ":
        return b""
    try:
        return b64decode(value[6:])
    except ValueError:
        return b""


def _for_header(real: str) -> bytes:
    if not real.isprintable() and _CONTROL.search(real):
        raise Refusal(
            403,
            "secret_unfit",
            "The secret's value has a line break or another control character, which no header "
            "can carry; set it again without, or with --in body.",
        )
    return real.encode()
