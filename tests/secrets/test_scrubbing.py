import asyncio
import gzip
import html
import json
import zlib
from base64 import b64encode
from urllib.parse import quote, quote_plus

import brotli
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from midwatch.gateway.credentials.decoding import decoded
from midwatch.gateway.credentials.replies import FrameScrubber, scrub_body
from midwatch.gateway.credentials.scrubber import Scrubber, spellings
from midwatch.gateway.messages import Body, Refusal
from midwatch.model.units import MiB
from tests.secrets.harness import Message, reply

KEY, FAKE = b"sk-sk-real-Zq3vT8mKd2Lx", b"sk-fake"
SCRUBBER = Scrubber(spellings(KEY.decode(), FAKE.decode()))
CODINGS = {
    "gzip": gzip.compress,
    "X-GZIP": lambda data: gzip.compress(data[:20]) + gzip.compress(data[20:]),
    "deflate": zlib.compress,
    "Deflate": lambda data: zlib.compress(data, wbits=-zlib.MAX_WBITS),
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": lambda data: zstandard.compress(data[:20]) + zstandard.compress(data[20:]),
    "br, gzip": lambda data: gzip.compress(brotli.compress(data, quality=1)),
    "identity": bytes,
}


def scrubbed(response):
    async def receive():
        return await Message.of(200, await scrub_body(response, SCRUBBER))

    return asyncio.run(receive())


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("piece", [1, 7, None])
def test_a_value_is_found_however_the_reply_is_compressed_and_cut(coding, piece):
    text = b"Wrong key: " + KEY + b", and again " + KEY
    packed = CODINGS[coding](text)
    pieces = [packed[at : at + piece] for at in range(0, len(packed), piece)] if piece else packed

    got = scrubbed(reply(pieces, content_encoding=coding))

    assert got.body == text.replace(KEY, FAKE)
    assert got.headers.get("content-encoding", "identity") == "identity"


@given(st.lists(st.sampled_from([KEY, KEY[:3], KEY[:-1], KEY[3:], b"\n"])), st.integers(1, 40))
def test_cutting_a_reply_changes_nothing(parts, size):
    text = b"".join(parts)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert scrubbed(reply(pieces)).body == text.replace(KEY, FAKE)


def test_an_event_is_not_kept_waiting_for_the_next():
    assert SCRUBBER.split(b"data: risks\n\n") == (b"data: risks\n\n", b"")
    assert SCRUBBER.split(b"data: sk-sk-r") == (b"data: ", b"sk-sk-r")


def test_a_small_clean_reply_is_passed_on_unchanged():
    packed = gzip.compress(b"an archive whose hash is checked")
    got = scrubbed(reply(packed, content_encoding="gzip"))
    assert (got.body, got.headers["content-encoding"]) == (packed, "gzip")


@pytest.mark.parametrize("coding", ["compress", "gzip", "br", "zstd"])
def test_a_reply_that_cannot_be_read_is_withheld(coding):
    with pytest.raises(Refusal, match="cannot be checked"):
        scrubbed(reply(b"\xff" + KEY, content_encoding=coding))


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_a_compression_bomb_comes_in_pieces(coding):
    async def sizes():
        body = Body(CODINGS[coding](bytes(64 * MiB)))
        return [len(piece) async for piece in decoded(body, [coding.encode()])]

    found = asyncio.run(sizes())
    assert sum(found) == 64 * MiB
    assert max(found) <= 9 * MiB


def test_each_usual_escape_is_scrubbed():
    real = 'p@ss w/rd+"é"<&>?>'
    scrubber = Scrubber(spellings(real, "placeholder-1234567890"))
    for spell in (quote, quote_plus, json.dumps, html.escape):
        assert scrubber.clean(spell(real).encode()).strip(b'"') == b"placeholder-1234567890"
    for before in ("", "a:", "ab:", "abc:"):
        login = b64encode((before + real).encode())
        assert login[8:20] not in scrubber.clean(login)


def test_a_websocket_message_is_scrubbed_across_fragments():
    def frames(*parts):
        return b"".join(Frame(*part).serialize(mask=False) for part in parts)

    padding = b"." * 70_000
    sent = frames(
        (Opcode.TEXT, b"key " + KEY[:9], False),
        (Opcode.PING, KEY),
        (Opcode.CONT, KEY[9:] + b" sk"),
        (Opcode.BINARY, padding + KEY),
    )
    scrub = FrameScrubber(SCRUBBER)

    got = b"".join(scrub(sent[at : at + 3]) for at in range(0, len(sent), 3))

    assert got == frames(
        (Opcode.TEXT, b"key ", False),
        (Opcode.PING, FAKE),
        (Opcode.CONT, FAKE + b" sk"),
        (Opcode.BINARY, padding + FAKE),
    )


def test_an_echo_of_the_request_reads_as_the_job_sent_it(harness):
    harness.set("KEY", KEY.decode(), hosts=["api.test"])
    job = harness.job("KEY")
    fake = job.env["KEY"]
    sent = {"x-key": fake, "authorization": "Basic " + b64encode(f"{fake}:".encode()).decode()}
    job.server = lambda request: reply(request.headers, location=f"/?key={KEY.decode()}")

    got = job("https://api.test", sent)

    assert got.json == {"host": "api.test", **sent}
    assert got.headers["location"] == f"/?key={fake}"
    assert job("https://api.test").headers["location"] == f"/?key={fake}"
