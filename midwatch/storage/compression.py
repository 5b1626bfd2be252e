"""Zstandard, with one context per thread: a context is costly to make and unsafe to share."""

import threading

import zstandard


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(data: bytes) -> bytes:
    return _contexts.compressor.compress(data)


def decompress(data: bytes | memoryview) -> bytes:
    """Only for what has passed its integrity check, since a frame states its own size."""
    return _contexts.decompressor.decompress(data)
