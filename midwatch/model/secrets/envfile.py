"""Reads `.env` and credential files, and distinguishes secrets from ordinary settings."""

import io
import re
from collections.abc import Iterator

import re2
from dotenv.parser import Binding, parse_stream

from midwatch.model.errors import Invalid
from midwatch.model.secrets.key_patterns import find_keys, is_placeholder
from midwatch.model.text.escape import decode_file

# A shorter value occurs by chance too often to be treated as a leak.
_MIN_LENGTH = 8

_SECRET_NAME = re.compile(
    r"(?:KEY|SECRET|TOKEN|PASS(?:WORD|WD|PHRASE)?|PWD|CREDENTIALS?|SALT|(?:^|_)(?:PAT|AUTH))"
    r"(?:_(?:BASE|\d+|V\d+|DEV|TEST|STAGING|PROD|PRODUCTION|LIVE|OLD|NEW))?$",
    re.IGNORECASE,
)
# With the word anywhere else, as in API_KEY_WEATHER or TOKEN_TTL, the value has to decide.
_SECRET_WORD = re.compile(
    r"(?:^|_)(?:(?:API)?KEY|SECRET|TOKEN|PASS(?:WORD|WD|PHRASE)?|PWD|CREDENTIALS?|SALT)_",
    re.IGNORECASE,
)
_ABOUT_A_SECRET = re.compile(
    r"_(?:ID|ARN|NAME|FILE|PATH|DIR|HOST|PREFIX|HEADER|VERSION|ALG|ALGORITHM|FINGERPRINT|ADDRESS)$",
    re.IGNORECASE,
)
_ANY_KEY = re.compile(r"KEY(?:_[A-Z0-9]+)?$", re.IGNORECASE)
_CREDENTIAL_KEY = re.compile(r"API|SECRET|ACCESS|PRIVATE|SIGN|CRYPT|MASTER|AUTH", re.IGNORECASE)
_WORD = r"(?:[A-Za-z][a-z]{0,14}(?:[A-Z][a-z]{1,14}){0,4}|[A-Z]{1,15}|v?[0-9]{1,4})"
_WORDS = re2.compile(rf"_*{_WORD}(?:[-_.:/,#]+{_WORD})*[-_:/]?")
# Alternating letters and digits, which suggest a random string rather than a word.
_RANDOM = re.compile(r"[A-Za-z]\d+[A-Za-z]+\d|\d[A-Za-z]+\d+[A-Za-z]|[A-Za-z0-9]{32}")
_SECRET_PARAMETER = re.compile(
    r"[?&](?:[\w-]{0,30}(?:key|token|secret|password|signature)|sig|auth|pass|pwd|appid)=([^&#]+)",
    re.IGNORECASE,
)
_PUBLIC_NAME = re.compile(r"PUBLIC|PUBLISHABLE", re.IGNORECASE)
_SECRET_URL_NAME = re.compile(r"WEBHOOK|DSN", re.IGNORECASE)
_WEBHOOK = re.compile(r"https://(?:hooks\.slack\.com|discord\.com/api/webhooks|hc-ping\.com)/")
_URL = re2.compile(r"(?i)[a-z][a-z0-9+.-]*://(?:[^/@\s:]*:(?P<password>[^/\s]+)@)?\S*")
_PATH = re.compile(r"[~.]{0,2}(?:/[\w.-]+)*/[a-z0-9_.-]+")
_SURELY_A_PATH = re.compile(
    r"^(?:[~.]|/(?:etc|home|mnt|opt|root|run|srv|tmp|usr|var|Users)/)|\.\w+$"
)
# What people leave in a file in place of a credential.
_FILLER = re.compile(
    r"change.?me.*|your[-_ ].*|<.*>|\$\{?[A-Z_]+\}?|(.)\1+|password|postgres|example|disabled",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""[^=]*=[ \t]*(['"])(?!-----BEGIN)((?:\\.|[^\\])*?)\1""", re.DOTALL)
_NETRC_PASSWORD = re.compile(r"\bpassword\s+(?:\"([^\"]*)\"|(\S+))")
_PRIVATE_KEY = re2.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)-----END")
_PEM_LINE = re.compile(r"[A-Za-z0-9+/]{40,}")


def read_env(text: str, name: str) -> dict[str, str]:
    """The variables of a `.env`, with nothing expanded. As in a shell, the last of a name wins."""
    variables = {}
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key and binding.value is None):
            source = binding.original.string
            line = binding.original.line + source[: -len(source.lstrip())].count("\n")
            # The line itself is not quoted, as it may well hold a secret.
            raise Invalid(
                f"{name}, line {line}: this is not NAME=value, or a quote is not closed; "
                "correct it, or put a # before it."
            )
        if binding.key:
            variables[binding.key] = _literal(binding)
    return variables


def secret_part(name: str, value: str) -> str | None:
    """What must stay secret of a variable's value: all, a URL's credential, or (None) nothing."""
    if is_placeholder(value.encode()):
        return None
    url = _URL.fullmatch(value)
    if url and url.group("password"):
        part: str = url.group("password")
    elif any(find_keys(value.encode())):
        part = value
    elif url:
        hides_key = _SECRET_URL_NAME.search(name) or is_webhook(name, value)
        part = value if hides_key and re.search(r"[/=][\w-]{16}", value) else ""
        if not (part or _PUBLIC_NAME.search(name)):
            part = next(filter(_RANDOM.search, _SECRET_PARAMETER.findall(value)), "")
    else:
        part = value if _named_as_secret(name, value) and not is_path(value) else ""
    return part if len(part) >= _MIN_LENGTH and not _FILLER.fullmatch(part) else None


def is_webhook(name: str, value: str) -> bool:
    return bool(_WEBHOOK.match(value)) or (value.startswith("https://") and "HOOK" in name.upper())


def secret_values(path: bytes, content: bytes) -> dict[str, str]:
    """The secrets in one of a workspace's protected files, each under a name that can be shown."""
    try:
        text = decode_file(content, "")
    except Invalid:  # A job can still read and send this file, so its secrets must be found.
        text = content.decode("latin-1")
    text = text.replace("\0", "")  # As in UTF-16 without a byte-order mark.
    *folders, file = path.lower().split(b"/")
    if file == b".netrc":
        passwords = ("".join(found) for found in _NETRC_PASSWORD.findall(text))
        return {f"password {n}": p for n, p in enumerate(passwords, 1) if secret_part("PASS", p)}
    if b".ssh" in folders:
        return dict(_private_keys(text))
    found: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(text)):
        if binding.key and binding.value and (part := secret_part(binding.key, _literal(binding))):
            # Each profile of ~/.aws/credentials has the same names.
            found[f"{binding.key} {len(found)}" if binding.key in found else binding.key] = part
    return found | dict(_private_keys(text))


def _named_as_secret(name: str, value: str) -> bool:
    if _PUBLIC_NAME.search(name):
        return False
    if _SECRET_NAME.search(name):
        return not is_lookup_key(name, value)
    named = _SECRET_WORD.search(name) and not _ABOUT_A_SECRET.search(name)
    return bool(named and _RANDOM.search(value))


def is_lookup_key(name: str, value: str) -> bool:
    """Not every key is a credential, as in SORT_KEY=created_at."""
    any_key = _ANY_KEY.search(name) and not _CREDENTIAL_KEY.search(name)
    return bool(any_key and _WORDS.fullmatch(value))


def is_path(value: str) -> bool:
    """A password may start with a slash too."""
    return bool(
        _PATH.fullmatch(value) and (_SURELY_A_PATH.search(value) or not _RANDOM.search(value))
    )


def _private_keys(text: str) -> Iterator[tuple[str, str]]:
    """One line of each key, which is found however the lines are joined.

    The first lines hold what all keys of a kind share, and the public half.
    """
    for number, body in enumerate(_PRIVATE_KEY.findall(text), 1):
        if lines := _PEM_LINE.findall(body.replace("\\n", "\n")):
            yield f"private key {number}", lines[-1]


def _literal(binding: Binding) -> str:
    """The value as typed. python-dotenv would turn the `\\t` of `"C:\\temp"` into a tab."""
    if not (quoted := _QUOTED.match(binding.original.string)):
        return binding.value or ""
    return re.sub(r"\\(')" if quoted[1] == "'" else r'\\(["\\])', r"\1", quoted[2])
