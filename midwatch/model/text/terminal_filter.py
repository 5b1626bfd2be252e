"""Filters the escape sequences in a sandbox's terminal output before a real terminal gets it.

Cursor moves, colours and screen modes pass. Sequences that set or report the window's title, use
the clipboard, print, or transfer files do not.
"""

import codecs
import re

_MAX_HELD = 4096
# Of the CSI sequences, `i` prints and `t` controls the window.
_ALLOWED = r"\x1b(?:\[[0-?]*[ -/]*[@-hj-su-~]|[()][0-B]|[78=>DEHM])"
_DROPPED = r"\x1b\[[0-?]*[ -/]*[it]|\x1b[\]PX^_k][^\x07\x1b]*(?:\x07|\x1b\\)|[\x05\x1b\x80-\x9f]"
_SEQUENCE = re.compile(f"({_ALLOWED})|{_DROPPED}")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[()]|[\]PX^_k][^\x07\x1b]*\x1b?)?\Z")


class TerminalFilter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text, max(0, len(text) - _MAX_HELD))
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return _SEQUENCE.sub(lambda match: match[1] or "", text[:end])
