"""Serves bytes that a job wrote, so that a browser saves them and never runs them."""

import re
from collections.abc import Iterator
from itertools import chain
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from midwatch.model.text.escape import visible

# Images are detected by content, not by name. SVG is left out, as it can hold a script.
_IMAGE_MAGIC = {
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
    first = next(content, b"")  # Before the headers go out, so an error gets its page.
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(visible(name), safe='')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        **({} if size is None else {"Content-Length": str(size)}),
    }
    return StreamingResponse(chain([first], content), headers=headers, media_type=media_type)


def image_type(start: bytes) -> str | None:
    return next((kind for kind, magic in _IMAGE_MAGIC.items() if re.match(magic, start)), None)
