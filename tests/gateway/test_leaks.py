"""Which spellings of a secret are found, with no I/O."""

import base64
import gzip
import json
import random
from urllib.parse import quote, quote_plus

import pytest

from midwatch.model.secrets.leaks import Detector, Scan

PASSWORD = 'co/rr+ect "hörse" \\ b&ttery>>>???'
KEY = "ghp_" + "Zq3xT9vLm2Kd8RwYb5Nc7HfJ1sPa4UeG6oXi"


def found(data, piece=None):
    detector = Detector()
    detector.set_values({PASSWORD.encode(): "the password"})
    scan, piece = Scan(detector), piece or len(data)
    results = (scan.feed(data[at : at + piece]) for at in range(0, len(data), piece))
    return next(filter(None, results), None)


def within_json(data):
    return json.dumps({"content": data.decode()}).encode()


SPELLINGS = {
    "plain": str.encode,
    "JSON": lambda text: json.dumps(text).encode(),
    "JSON as PHP writes it": lambda text: json.dumps(text).replace("/", "\\/").encode(),
    "JSON in JSON": lambda text: json.dumps(json.dumps(text)).encode(),
    "all escaped": lambda text: "".join(f"\\u{ord(char):04X}" for char in text).encode(),
    "URL": lambda text: quote(text, safe="").encode(),
    "form": lambda text: quote_plus(text).encode(),
    "base64": lambda text: base64.b64encode(text.encode()),
    "base64 for URLs": lambda text: b"/up/" + base64.urlsafe_b64encode(text.encode()).rstrip(b"="),
    "base64 in a form": lambda text: b"f=" + quote_plus(base64.b64encode(text.encode())).encode(),
    "wrapped base64 in JSON": lambda text: within_json(base64.encodebytes(text.encode())),
    "gzip": lambda text: gzip.compress(text.encode() * 3),
    "gzip as one part": lambda text: (
        b"--a\r\n\r\n" + gzip.compress(text.encode() * 3) + b"\r\n--a--"
    ),
    "a second gzip member": lambda text: gzip.compress(b"a") + gzip.compress(text.encode() * 3),
    "gzipped JSON": lambda text: gzip.compress(json.dumps(text * 3).encode()),
    "gzip in base64": lambda text: within_json(base64.b64encode(gzip.compress(text.encode() * 3))),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_secret_is_found_however_it_is_spelled_aligned_or_cut(spell):
    for before in ("", "A=", "AB=", "ABC=", "# " + "settings " * 5 + "\n"):
        for piece in (None, 7):
            assert found(spell(before + PASSWORD + "\n"), piece) == "the password"
            assert found(spell(before + KEY + "\n"), piece) == "a string shaped like a GitHub token"
        assert found(spell(before + "PORT=8080\nURL=https://example.test/a\n")) is None


@pytest.mark.parametrize(
    "text",
    [
        b"Basic " + base64.b64encode(b"me:ghp_midwatch3xt7vlm2kd6rwyb5nc7hfj1spa4ueg6"),
        b"/f?X-Amz-Credential=AKIA" + b"Q3XT9VLM2KD8RWYB%2F20270101%2Fus-east-1%2Fs3",
        b"/f?AWSAccessKeyId=AKIA" + b"Q3XT9VLM2KD8RWYB&Expires=1",
        b"a task-specific-risk-assessment-of-the-whole-quarterly-report",
        random.Random(1).randbytes(2**20),
        base64.b64encode(random.Random(2).randbytes(2**20)),
        b"\x1f\x8b\x08" * 10_000,
    ],
    ids=range(7),
)
def test_ordinary_traffic_is_not_flagged(text):
    assert found(text) is None


def test_a_compression_bomb_is_unpacked_only_up_to_the_limit():
    member = gzip.compress(bytes(2**24))
    assert found(gzip.compress(member * 2000)) is None  # 32 GiB, were it all unpacked.
