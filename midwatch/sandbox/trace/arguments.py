"""A command line as the audit trail may keep it: its outline, without what could be data.

Jobs put keys, request bodies and the contents of files into arguments. So a word is kept only if it
looks like an option, a name or a path.
"""

import re
from collections.abc import Iterable
from itertools import pairwise

_LEFT_OUT = "…"
_TAKES_DATA = re.compile(
    r"-[deFHpu]|--?[\w-]*(auth|body|cookie|data|form|header|json|key|pass|secret|token|user)[\w-]*"
)
_OPTION = re.compile(r"--[a-z][a-z-]{0,30}(?==|$)|-[a-zA-Z]{1,6}$|-[a-zA-Z]")
_ADDRESS = re.compile(r"([a-z]{2,12}://)(?:\S*@)?([a-z0-9.-]{0,100}(?::[0-9]{1,5})?)(?=[/?#]|$)")
_PLAIN = re.compile(r"(?:[A-Za-z0-9_./@+*~-]|==){1,120}")
_RUN = re.compile(r"[A-Za-z0-9]+")
_WORD = re.compile(r"[A-Z]?[a-z]{1,16}[0-9]{0,3}|[A-Z]{1,12}|[0-9]{1,8}[A-Za-z]?|.{1,3}")


def outline(argv: Iterable[str]) -> str:
    return " ".join(
        _LEFT_OUT if _TAKES_DATA.fullmatch(before) and not word.startswith("-") else _kept(word)
        for before, word in pairwise(["", *argv])
    )


def _kept(word: str) -> str:
    if option := _OPTION.match(word):
        return word if option[0] == word else option[0] + _LEFT_OUT
    if address := _ADDRESS.match(word):
        # The gateway's entries have the rest, with its secrets taken out.
        return address[1] + address[2] + ("/" + _LEFT_OUT if word[address.end() :] else "")
    if _PLAIN.fullmatch(word) and all(map(_WORD.fullmatch, _RUN.findall(word))):
        return word
    return _LEFT_OUT
