"""Which variables `secret import` leaves out. The leak check has its own rules, in `envfile`."""

import re

import re2

from midwatch.model.secrets.envfile import is_lookup_key, is_path, is_webhook, secret_part

# What a file holds where a value is switched off, or is still to be filled in.
_NO_VALUE = re.compile(
    r"\(?(?:null|nil|none|undefined|empty|true|false)\)?|yes|no|on|off|[01~]|\[ *\]|\{ *\}"
    r"|\$\{\w+\}|<[\w -]+>|x{3,}|\*{3,}|\.{3}|todo|change[-_ ]?me|your[-_ ][a-z_ -]+",
    re.IGNORECASE,
)
_ENDS_AS_SECRET = re.compile(r"(?:SECRET|PASS(?:WORD|WD)?|PWD|PIN|KEY|TOKEN)$", re.IGNORECASE)
_MENTIONS_SECRET = re.compile(r"SECRET|PASS|PWD|PIN|KEY|TOKEN|AUTH|CRED|LOGIN|SALT", re.IGNORECASE)
_LOOKUP_NAME = re.compile(r"SORT|PARTITION|PRIMARY|FOREIGN|CACHE|ROUTING|PROJECT", re.IGNORECASE)
_SETTING_NAME = re.compile(
    r"(?:^|_)(?:NAME|TITLE|HOST|REGION|MODEL|VERSION|TZ|LANG|PUBLIC_KEY|PUBLISHABLE_KEY)$", re.I
)
# A number, a word or two, a path, a mail address, or a URL with no login and no query.
_SIMPLE = re.compile(
    r"[0-9.:]{1,15}|[A-Za-z][a-z ._-]{0,40}[0-9.]{0,4}|[A-Z]{1,8}|[~.]{0,2}/[\w./-]*"
    r"|[\w.+-]+@[\w-]+\.[a-z.]+|[a-z+]+://[^@?\s]*"
)
# Words and numbers with punctuation between them: en_US.UTF-8, Europe/Berlin, [1, 2] or 30s.
_TERM = (
    r"(?:(?:\p{Lu}?\p{Ll}{1,20}(?:\p{Lu}\p{Ll}{2,14}){0,3}|\p{Lu}{1,15})[0-9]{0,3}"
    r"|[0-9]{1,20}[A-Za-z]{0,3}|#[0-9A-Fa-f]{6}|\$\{\w+\})(?::[0-9]{1,5})?"
)
_GAP = r"""(?:[-_ ,.;/*#@+()\[\]{}"']|://)"""
_TERMS = re2.compile(rf"{_GAP}*(?:{_TERM}(?:{_GAP}+{_TERM})*{_GAP}*)?")


def why_not_secret(name: str, value: str) -> str | None:
    """When in doubt, None: a secret that is left out stays where jobs can read it."""
    if _NO_VALUE.fullmatch(value):
        return "it holds no real value"
    if is_webhook(name, value) or secret_part(name, value) or not _is_setting(name, value):
        return None
    return "it looks like an ordinary setting"


def _is_setting(name: str, value: str) -> bool:
    if _SETTING_NAME.search(name):
        return True
    if _ENDS_AS_SECRET.search(name):
        names_a_file = name.upper().endswith("KEY") and is_path(value)
        return names_a_file or bool(_LOOKUP_NAME.search(name) and is_lookup_key(name, value))
    if _SIMPLE.fullmatch(value):
        return True
    has_login = "://" in value and "@" in value
    return not (has_login or _MENTIONS_SECRET.search(name)) and bool(_TERMS.fullmatch(value))
