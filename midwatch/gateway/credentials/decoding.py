"""Decodes a `Content-Encoding` as a stream, in bounded memory at any compression ratio."""

import asyncio
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from dataclasses import replace

import brotli
import zstandard

from midwatch.gateway.messages import PIECE_SIZE, Body, Headers, Refusal, Response

_Decoder = Callable[[bytes], Iterator[bytes]]

_MAX_LAYERS = 3
# zstandard has no cap on its output, but this much input gives at most 8 MiB.
_ZSTD_STEP = 256
_ZSTD_WINDOW = 8 * 2**20  # The most that HTTP allows.


def encodings(headers: Headers) -> list[bytes]:
    """The content encodings, in the order in which they were applied."""
    named = [value for name, value in headers if name.lower() == b"content-encoding"]
    if not named:
        return named
    names = (name.strip() for name in b",".join(named).lower().split(b","))
    return [name for name in names if name not in (b"", b"identity")]


def decoded(pieces: AsyncIterable[bytes], layers: list[bytes]) -> AsyncIterator[bytes]:
    if len(layers) > _MAX_LAYERS or not all(layer in _DECODERS for layer in layers):
        raise _unreadable("in a way that the gateway cannot undo")
    stream = aiter(pieces)
    for layer in reversed(layers):
        stream = _through(stream, _DECODERS[layer]())
    return stream


def uncompressed(response: Response) -> Response:
    if not (layers := encodings(response.headers)):
        return response
    headers = [pair for pair in response.headers if pair[0].lower() != b"content-encoding"]
    return replace(response, headers=headers, body=Body(decoded(response.body, layers)))


async def _through(pieces: AsyncIterator[bytes], decode: _Decoder) -> AsyncIterator[bytes]:
    async for piece in pieces:
        try:
            for part in decode(piece):
                if part:
                    yield part
                if len(part) >= PIECE_SIZE:
                    await asyncio.sleep(0)  # Let other tasks run during a long decompression.
        except (zlib.error, brotli.error, zstandard.ZstdError):
            raise _unreadable("wrongly") from None


def _zlib(bits_for: Callable[[int], int]) -> _Decoder:
    inflater = None

    def decode(data: bytes) -> Iterator[bytes]:
        nonlocal inflater
        part = b""
        while data or (len(part) == PIECE_SIZE and inflater and not inflater.eof):
            if inflater is None or inflater.eof:  # A gzip stream may have several members.
                inflater = zlib.decompressobj(bits_for(data[0]))
            part = inflater.decompress(data, PIECE_SIZE)
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            yield part

    return decode


def _gzip() -> _Decoder:
    return _zlib(lambda _: 16 + zlib.MAX_WBITS)


def _deflate() -> _Decoder:
    """Some servers leave out the zlib header that the standard asks for."""
    return _zlib(lambda first: zlib.MAX_WBITS if first & 0x8F == 8 else -zlib.MAX_WBITS)


def _brotli() -> _Decoder:
    decompressor = brotli.Decompressor()

    def decode(data: bytes) -> Iterator[bytes]:
        yield (part := decompressor.process(data, output_buffer_limit=PIECE_SIZE))
        while not decompressor.is_finished() and (part or not decompressor.can_accept_more_data()):
            yield (part := decompressor.process(b"", output_buffer_limit=PIECE_SIZE))

    return decode


def _zstd() -> _Decoder:
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
    stream = decompressor.decompressobj(read_across_frames=True)
    return lambda data: (
        stream.decompress(data[at : at + _ZSTD_STEP]) for at in range(0, len(data), _ZSTD_STEP)
    )


def _unreadable(how: str) -> Refusal:
    return Refusal(
        502,
        "reply_unreadable",
        f"The reply is compressed {how}, so it cannot be checked for secrets; "
        "send Accept-Encoding: identity.",
    )


_DECODERS: dict[bytes, Callable[[], _Decoder]] = {
    b"gzip": _gzip,
    b"x-gzip": _gzip,
    b"deflate": _deflate,
    b"br": _brotli,
    b"zstd": _zstd,
}
