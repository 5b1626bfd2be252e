"""Handing out bytes that a job wrote, so that a browser saves them and never runs them."""

import re
from collections.abc import Iterator
from itertools import chain
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from midwatch.model.text.escape import visible

# By content and not by name, and never SVG, which can hold a script.
_PICTURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def attachment(
    name: str,
    content: Iterator[bytes],
    media_type: str = "application/octet-stream",
    size: int | None = None,
) -> StreamingResponse:
    first = next(content, b"")  # While an error can still be a page.
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(visible(name), safe='')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        **({} if size is None else {"Content-Length": str(size)}),
    }
    return StreamingResponse(chain([first], content), headers=headers, media_type=media_type)


def picture_type(start: bytes) -> str | None:
    return next((kind for kind, magic in _PICTURES.items() if re.match(magic, start)), None)
