"""What the keys of well-known services look like, and how a placeholder is told from one."""

from collections.abc import Iterator
from typing import NamedTuple

import re2

# Every placeholder contains this marker, in upper case if its key format has no lower case.
MARKER = "midwatch"


class KeyPattern(NamedTuple):
    name: str  # Follows "shaped like" in messages.
    prefix: str  # Reveals only the kind of key, so a placeholder keeps it.
    rest: str


# The first match wins, so a longer prefix comes before a shorter one.
KEY_PATTERNS = (
    KeyPattern("an Anthropic key", r"sk-ant-[a-z]{3,5}[0-9]{2}-", r"[\w-]{32,}"),
    KeyPattern("an OpenRouter key", r"sk-or-v1-", r"[0-9a-f]{64}"),
    KeyPattern("an OpenAI key", r"sk-(?:proj|svcacct|admin)-", r"[\w-]{32,}"),
    KeyPattern("an OpenAI key", r"sk-", r"[A-Za-z0-9]{32,}"),
    KeyPattern("a Replicate token", r"r8_", r"[A-Za-z0-9]{37}"),
    KeyPattern("a Groq key", r"gsk_", r"[A-Za-z0-9]{48,}"),
    KeyPattern("an xAI key", r"xai-", r"[A-Za-z0-9]{64,}"),
    KeyPattern("a Hugging Face token", r"hf_", r"[A-Za-z0-9]{34,}"),
    KeyPattern("a Google API key", r"AIza", r"[\w-]{35}"),
    KeyPattern("a Google client secret", r"GOCSPX-", r"[\w-]{28}"),
    KeyPattern("a GitHub token", r"gh[pousr]_", r"[A-Za-z0-9]{36,}"),
    KeyPattern("a GitHub token", r"github_pat_", r"\w{60,}"),
    KeyPattern("a GitLab token", r"glpat-", r"[\w-]{20,}"),
    KeyPattern("a Slack token", r"xox[abeprs]-", r"[0-9]{8,}-[A-Za-z0-9-]{20,}"),
    KeyPattern("a Stripe key", r"[sr]k_(?:live|test)_", r"[A-Za-z0-9]{24,}"),
    KeyPattern("a SendGrid key", r"SG\.", r"[\w-]{22}\.[\w-]{43}"),
    KeyPattern("an npm token", r"npm_", r"[A-Za-z0-9]{36}"),
    KeyPattern("a PyPI token", r"pypi-AgE", r"[\w-]{50,}"),
    # Not ASIA: temporary key ids appear in many download links that a job only follows.
    KeyPattern("an AWS key id", r"AKIA", r"[A-Z0-9]{16}\b"),
    # Require key data too: the BEGIN line alone appears in any program that reads keys.
    KeyPattern(
        "a private key",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----",
        r"(?:\s|\\[rn])*[A-Za-z0-9+/]{40,}",
    ),
)

_OPTIONS = re2.Options()
_OPTIONS.encoding = re2.Options.Encoding.LATIN1  # Bodies are bytes, and need not be UTF-8.
# In JSON text a key may follow an escaped newline, where `\b` sees no boundary.
_START = r"(?:^|[^A-Za-z0-9]|\\[nrt])"
_ANY = re2.compile(
    f"{_START}({'|'.join(shape.prefix + shape.rest for shape in KEY_PATTERNS)})".encode(), _OPTIONS
)
_PLACEHOLDER = re2.compile(
    f"{MARKER}[a-z0-7]{{12}}|AKIA{MARKER.upper()}[A-Z2-7]{{8}}".encode(), _OPTIONS
)
_PREFIXES = [(shape, re2.compile(shape.prefix.encode(), _OPTIONS)) for shape in KEY_PATTERNS]


def is_placeholder(value: bytes) -> bool:
    return _PLACEHOLDER.search(value) is not None


def find_keys(data: bytes) -> Iterator[tuple[str, bytes]]:
    """The name and text of each string that is shaped like a real key."""
    for match in _ANY.finditer(data):
        key = match[1]
        # The keys in AWS's manuals end in EXAMPLE, and people type a row of x for "yours here".
        if not (is_placeholder(key) or key.endswith(b"EXAMPLE") or len(set(key[-16:])) < 3):
            yield next(shape.name for shape, prefix in _PREFIXES if prefix.match(key)), key


def known_prefix(value: str) -> str:
    """The start of a key that only tells its kind, such as `sk-proj-`."""
    found = (prefix.match(value.encode()) for _, prefix in _PREFIXES)
    return next((match[0].decode() for match in found if match), "")
