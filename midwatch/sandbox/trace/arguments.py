"""Redacts a command line for the audit log.

Jobs put keys, request bodies and the contents of files into arguments. So an argument is kept only
if it looks like an option, a name or a path.
"""

import re
from collections.abc import Iterable
from itertools import pairwise

_REDACTED = "…"
_TAKES_DATA = re.compile(
    r"-[deFHpu]|--?[\w-]*(auth|body|cookie|data|form|header|json|key|pass|secret|token|user)[\w-]*"
)
_OPTION = re.compile(r"--[a-z][a-z-]{0,30}(?==|$)|-[a-zA-Z]{1,6}$|-[a-zA-Z]")
_ADDRESS = re.compile(r"([a-z]{2,12}://)(?:\S*@)?([a-z0-9.-]{0,100}(?::[0-9]{1,5})?)(?=[/?#]|$)")
_PLAIN = re.compile(r"(?:[A-Za-z0-9_./@+*~-]|==){1,120}")
_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]+")
_WORD = re.compile(r"[A-Z]?[a-z]{1,16}[0-9]{0,3}|[A-Z]{1,12}|[0-9]{1,8}[A-Za-z]?|.{1,3}")


def redact(argv: Iterable[str]) -> str:
    return " ".join(
        _REDACTED if _TAKES_DATA.fullmatch(before) and not arg.startswith("-") else _redact(arg)
        for before, arg in pairwise(["", *argv])
    )


def _redact(arg: str) -> str:
    if option := _OPTION.match(arg):
        return arg if option[0] == arg else option[0] + _REDACTED
    if address := _ADDRESS.match(arg):
        # The gateway's audit entries have the rest of the URL, with secrets redacted.
        return address[1] + address[2] + ("/" + _REDACTED if arg[address.end() :] else "")
    if _PLAIN.fullmatch(arg) and all(map(_WORD.fullmatch, _ALPHANUMERIC.findall(arg))):
        return arg
    return _REDACTED
