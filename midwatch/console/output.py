"""A window on a run's output, as text. However long the log, only the window is read."""

import codecs
import re
from base64 import b64decode
from itertools import groupby

from typing_extensions import TypedDict

from midwatch.console.reading import readable
from midwatch.model.runs.run import LogPage
from midwatch.model.units import KiB

WINDOW = 64 * KiB

_COLOURS_AND_ERASING = re.compile(r"\x1b\[[0-9;?]{0,40}[mKGhl]")


class Piece(TypedDict):
    stream: str  # stdout, stderr, or `note` for a line that Midwatch adds.
    text: str


class Window(TypedDict):
    pieces: list[Piece]
    start: int
    end: int
    size: int
    attempt: int
    finished: bool


def window(page: LogPage, attempt: int = 0) -> Window:
    """`attempt` is that of the output before this page, if any is shown."""
    pieces: list[Piece] = []
    remaining, unfinished = WINDOW, 0
    for (number, stream), chunks in groupby(page["chunks"], lambda c: (c["attempt"], c["stream"])):
        if not remaining:
            break
        if number != attempt and number > 1:
            pieces.append({"stream": "note", "text": f"Attempt {number}"})
        data, attempt = b"".join(b64decode(chunk["data"]) for chunk in chunks)[:remaining], number
        remaining -= len(data)
        text, consumed = codecs.utf_8_decode(data, "surrogateescape", False)
        unfinished = len(data) - consumed
        pieces.append({"stream": stream, "text": _readable(text)})
    end = page["start"] + WINDOW - remaining
    finished = page["finished"] and end == page["end"]
    return {
        "pieces": pieces,
        "start": page["start"],
        "end": end if finished else end - unfinished,  # A split character is read again next time.
        "size": page["size"],
        "attempt": attempt,
        "finished": finished,
    }


def _readable(text: str) -> str:
    """A progress bar's redrawn line becomes several, so nothing that was printed is covered up."""
    return readable(_COLOURS_AND_ERASING.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))
