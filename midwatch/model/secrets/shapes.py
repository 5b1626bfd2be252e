"""Gives a placeholder the structure that clients check in the real value."""

import json
import re
from base64 import b32encode, urlsafe_b64encode
from typing import NamedTuple
from urllib.parse import unquote

from midwatch.model.secrets.key_patterns import MARKER, known_prefix

MIN_TAG_LENGTH, MAX_LENGTH, USUAL_LENGTH = 12, 256, 40

_MIN_LENGTH = len(MARKER) + MIN_TAG_LENGTH
_MAX_PARTS = 8  # Each is numbered with one of the digits that a placeholder can hold.
_JWT = re.compile(r"eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+", re.ASCII)
_YEAR_2100 = 4102444800
# Telegram's `123456789:AAF...`, `ID:SECRET`, or Discord's three parts. The punctuation in a
# password is secret too, so a separator counts only between parts that are long or numbers.
_PART = r"(?:[0-9]+|[\w@+/=-]{6,})"
_SEPARATED = re.compile(rf"{_PART}(?:[.:|]{_PART}){{1,4}}", re.ASCII)
# Mailchimp's and DeepL's clients choose their host by this suffix.
_ROUTED = re.compile(r"([0-9a-f-]{32,36})(-us[0-9]{1,2}|:fx)")
_LOGIN_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]{0,30}://)(?P<user>[^:/?#\s]*)(?::(?P<password>[^/?#\s]*))?"
    r"@(?P<host>[\w.,:\[\]-]+)(?P<path>/[^?#@\s]*)?(?:\?(?P<query>[^#@\s]*))?"
)
# A name, a small number or a mail address, as opposed to something random.
_READABLE = re.compile(
    r"[A-Za-z]?[a-z._-]{0,20}[0-9]{0,5}|[A-Z]{1,10}|[\w.+-]{1,64}@[\w.-]+\.[a-z]+", re.ASCII
)
_OPTION_NAME = re.compile(r"[a-z._-]{1,30}(?:[A-Z]{1,3}[a-z]{2,15}){0,4}[A-Z]{0,3}")
_SECRET_OPTION = re.compile(r"key|token|secret|pass|pwd|sig|cred|auth$", re.IGNORECASE)


class MaskedUrl(NamedTuple):
    text: str
    hidden: dict[str, str]  # By placeholder, each secret part, with its percent-encoding undone.


def filled(start: str, seed: bytes, length: int) -> str:
    letters = b32encode(seed).decode().rstrip("=").lower()
    return (start + letters * (length // len(letters) + 1))[:length]


def numbered(number: int, seed: bytes) -> str:
    """The placeholder for one more part of a secret that has several."""
    return filled(f"{MARKER}{number}", seed, USUAL_LENGTH)


def shaped_token(value: str, seed: bytes) -> str | None:
    """A placeholder with the token's separators, or None if it has no structure to keep."""
    if _JWT.fullmatch(value):
        header, claims = {"alg": "HS256", "typ": "JWT"}, {"iss": MARKER, "exp": _YEAR_2100}
        # A length that is a multiple of four is valid base64, whatever its last letter.
        return f"{_encoded(header)}.{_encoded(claims)}.{filled(MARKER, seed, 44)}"
    if routed := _ROUTED.fullmatch(value):
        return filled(MARKER, seed, len(routed[1])) + routed[2]
    prefix = known_prefix(value)
    rest = value.removeprefix(prefix)
    if len(rest) > MAX_LENGTH or not _SEPARATED.fullmatch(rest):
        return None
    longest = max(re.split(r"[.:|]", rest), key=len)
    if len(longest) < _MIN_LENGTH:
        return None
    digits = f"1{int.from_bytes(seed)}" * 4

    def imitate(part: re.Match[str]) -> str:
        if part[0] == longest:
            return filled(MARKER, seed, len(longest))
        return digits[: len(part[0])] if part[0].isdigit() else filled("", seed, len(part[0]))

    return prefix + re.sub(r"[^.:|]+", imitate, rest)


def masked_url(value: str, seed: bytes) -> MaskedUrl | None:
    """A URL with a login, with a placeholder for the password and for all that looks random."""
    if not (url := _LOGIN_URL.fullmatch(value)):
        return None
    password = unquote(url["password"] or url["user"])  # A lone user is a token.
    hidden: dict[str, str] = {}

    def hide(text: str) -> str:
        hidden[fake := numbered(len(hidden), seed)] = unquote(text)
        return fake

    def mask(text: str) -> str:
        readable = _READABLE.fullmatch(unquote(text)) and password not in unquote(text)
        return text if readable else hide(text)

    def mask_option(option: str) -> str:
        name, equals, text = option.partition("=")
        if not (equals and _OPTION_NAME.fullmatch(name)):
            return hide(option)
        return f"{name}={hide(text) if text and _SECRET_OPTION.search(name) else mask(text)}"

    if url["password"]:
        fake = hide(url["password"])  # First, so that its number never changes.
        login = f"{mask(url['user'])}:{fake}"
    else:
        login = hide(url["user"]) + ("" if url["password"] is None else ":")
    path = "/".join(map(mask, (url["path"] or "").split("/")))
    query = "&".join(map(mask_option, filter(None, (url["query"] or "").split("&"))))
    if not password or len(hidden) > _MAX_PARTS:
        return None
    return MaskedUrl(f"{url['scheme']}{login}@{url['host']}{path}{query and '?'}{query}", hidden)


def _encoded(document: object) -> str:
    text = json.dumps(document, separators=(",", ":"))
    return urlsafe_b64encode(text.encode()).decode().rstrip("=")
