"""A placeholder has the structure that clients check, and nothing of the value."""

import re
from base64 import b64decode, b64encode
from urllib.parse import quote, urlsplit

import jwt
import pytest

from midwatch.model.secrets.key_patterns import find_keys, is_placeholder
from midwatch.model.secrets.parse import define
from midwatch.model.secrets.placeholders import grant_of
from tests.secrets.harness import reply

RANDOM = "Zq3vT8mKd2Lx9RbW7nYc4HsJ6pFg1AeU5oDi0NtXy7k"
TELEGRAM = "123456789:AAFq3vT8mKd2Lx9RbW7nYc4HsJ6pFg1AeU5"
LOGIN_URL = "https://bot:Zq3vT8mKd2Lx@a.test/v1"
JWT = jwt.encode({"role": "service_role"}, RANDOM)
FAKE = r"midwatch[a-z0-7]+"


def grant(value):
    return grant_of(define("KEY", {"value": value}), "1", bytes(range(32)))


@pytest.mark.parametrize(
    ("value", "shape"),
    [
        (TELEGRAM, r"(?!123456789)\d{9}:\w{35}"),
        (f"{RANDOM[:24]}.{RANDOM[5:11]}.{RANDOM}", r"\w{24}\.\w{6}\.\w{43}"),
        (f"SG.{RANDOM[:22]}.{RANDOM}", r"SG\.\w{22}\.\w{43}"),
        ("9f86d081884c7d659a2feaa0c55ad015-us6", r"\w{32}-us6"),
        (f"redis://default:{RANDOM}@db.test:6379/0", rf"redis://default:{FAKE}@db\.test:6379/0"),
        ("redis://:p@ss@db.test", rf"redis://:{FAKE}@db\.test"),
        ("amqp://guest:guest@mq.test/", rf"amqp://{FAKE}:{FAKE}@mq\.test/"),
        (f"https://{RANDOM}@o1.test/42", rf"https://{FAKE}@o1\.test/42"),
        (f"https://{RANDOM}:x@git.test/{RANDOM}", rf"https://{FAKE}:{FAKE}@git\.test/{FAKE}"),
        (
            f"mongodb://app:{RANDOM}@a:1,b:2/db?authSource=admin&tlsKeyPassword=tulip",
            rf"mongodb://app:{FAKE}@a:1,b:2/db\?authSource=admin&tlsKeyPassword={FAKE}",
        ),
        # A password's own punctuation is secret, and so is a URL that can be read in two ways.
        ("tulip.rain:7", FAKE),
        (f"a.{RANDOM}", FAKE),
        ("redis://u:p@ss/word@db.test", FAKE),
    ],
)
def test_a_placeholder_keeps_the_structure_and_no_secret_part(value, shape):
    shown = grant(value).shown()
    assert re.fullmatch(shape, shown)
    assert is_placeholder(shown.encode())
    assert not any(find_keys(shown.encode()))
    assert not any(RANDOM[at : at + 4] in shown for at in range(len(RANDOM) - 3))


def test_the_placeholder_of_a_jwt_decodes_and_has_none_of_its_claims():
    claims = jwt.decode(grant(JWT).shown(), options={"verify_signature": False, "verify_exp": True})
    assert claims.keys() == {"iss", "exp"}


@pytest.mark.parametrize("value", [TELEGRAM, JWT, LOGIN_URL])
def test_a_shaped_placeholder_is_swapped_and_scrubbed_whole(harness, value):
    harness.set("KEY", value, hosts=["a.test"], places=["header", "query", "body"])
    job = harness.job("KEY")
    fake, job.server = job.env["KEY"], lambda request: reply({"seen": value})

    answer = job(f"https://a.test/?k={quote(fake, safe='')}", {"X-Key": fake}, {"key": fake})

    [sent] = job.sent
    assert sent.first == f"/?k={quote(value, safe='')}"
    assert (sent.headers["x-key"], sent.json) == (value, {"key": value})
    assert answer.json == {"seen": fake}


def test_a_urls_password_is_swapped_where_the_client_puts_it(harness):
    harness.set("KEY", "https://bot:p%40ss-Zq3v@a.test/v1", hosts=["a.test"])
    job = harness.job("KEY")
    url, job.server = urlsplit(job.env["KEY"]), lambda request: reply({"seen": "p@ss-Zq3v"})
    basic = b64encode(f"{url.username}:{url.password}".encode()).decode()

    answer = job("https://a.test/v1", {"Authorization": f"Basic {basic}"})

    assert b64decode(job.sent[0].headers["authorization"][6:]) == b"bot:p@ss-Zq3v"
    assert answer.json == {"seen": url.password}


# What release 0.1.0 gave a job for these values, with this seed.
@pytest.mark.parametrize(
    ("value", "released"),
    [
        (TELEGRAM, "midwatchaaaqeayeaudaocajbifqydiob4ibceqtcqkrm"),
        (LOGIN_URL, "midwatchaaaqeayeaudaocajbifqydiob4"),
    ],
)
def test_a_placeholder_of_an_earlier_release_still_works(harness, monkeypatch, value, released):
    harness.set("KEY", value, hosts=["a.test"])
    monkeypatch.setattr(
        "midwatch.service.secrets.vault.grant_of",
        lambda secret, revision, _: grant_of(secret, revision, bytes(range(32))),
    )
    job = harness.job("KEY")
    job("https://a.test", {"X-Key": released})
    assert job.env["KEY"] != released
    assert job.sent[0].headers["x-key"] == value
