"""The gateway's own parsers, on arbitrary input. FUZZ_EXAMPLES=100000 makes a long run of it."""

import contextlib
import ipaddress
import os
import posixpath
import struct
from urllib.parse import unquote

from hypothesis import given, settings
from hypothesis import strategies as st

from midwatch.model.errors import Invalid
from midwatch.model.network.hostnames import Destination, normal_host
from midwatch.model.network.policy import Policy
from midwatch.model.network.rules import Call, parse_rule
from midwatch.model.network.urlpaths import read_path
from midwatch.model.secrets.leaks import Detector, Scan
from midwatch.model.task import BodyRule, TaskSpec
from midwatch.sandbox_image.network import preamble
from midwatch.sandbox_image.network.names import Names

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "200")))


def joined(*parts):
    return st.lists(st.sampled_from(parts), max_size=10).map("".join)


rule_texts = st.text(max_size=30) | joined(
    *("GET ", "put,", "https://", "tcp://", "*", "**", ".", "a", "test", "ß", ":", "443", "0"),
    *("/", "..", "%2F", "%", "[", "]", "::1", "@", " ", "\n", "(", "\\"),
)
paths = joined(
    *("/", "/ok", "/admin", "/..", "/.", "..", ";", "%2f", "%2e", "%25", "%5c", "\\", "%20", "a")
).map(lambda path: f"/ok{path}")
labels = st.lists(st.from_regex(r"[a-zA-Z0-9_-]{1,20}", fullmatch=True), max_size=5)


def query(name, kind=1):
    encoded = b"".join(bytes([len(label)]) + label.encode() for label in name)
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + encoded + struct.pack("!BHH", 0, kind, 1)


def get(path):
    return Call(Destination("https", "a.test", 443), frozenset({"GET"}), read_path(path.encode()))


@fuzz
@given(rule_texts, st.none() | st.text(max_size=10))
def test_any_text_is_a_rule_or_a_clear_error(text, body):
    with contextlib.suppress(Invalid):
        rule = parse_rule(
            text if body is None else BodyRule.model_construct(request=text, body=body)
        )
        assert rule.may_match(get("/a")) or not rule.grants(get("/a"))


@fuzz
@given(rule_texts)
def test_a_host_has_one_spelling(text):
    try:
        host = normal_host(text)
    except Invalid:
        return
    assert normal_host(host) == host == host.lower()


@fuzz
@given(paths)
def test_no_server_takes_an_allowed_path_for_one_outside_the_rule(path):
    policy = Policy.of(TaskSpec(command="true", allow=["a.test/ok/**"]))
    decision = policy.decide(get(path))
    if decision.action == "allow":
        for reading in (path, unquote(path), unquote(unquote(path)).replace("\\", "/")):
            for seen in (reading, "/".join(part.split(";")[0] for part in reading.split("/"))):
                assert f"{posixpath.normpath(seen)}/".startswith("/ok/")
    elif decision.reason == "not_allowed":
        assert parse_rule(policy.suggest_rule(get(path))).grants(get(path))


@fuzz
@given(st.binary(max_size=80), labels, st.integers(0, 60))
def test_any_datagram_gets_a_sound_reply_or_none(noise, name, keep):
    datagram = query(name)[:keep] + noise
    if reply := Names().answer(datagram):
        assert reply[:2] == datagram[:2]
        assert reply[2] & 0x80
        assert len(reply) <= len(datagram) + 16


@fuzz
@given(labels)
def test_a_name_gets_a_public_address_that_leads_back_to_it(name):
    names, name = Names(), [*name, "test"]
    address = ".".join(map(str, names.answer(query(name))[-4:]))
    assert ipaddress.ip_address(address).is_global
    assert names.name_at(address) == ".".join(name).lower()
    assert names.answer(query(name, kind=16))[6:8] == b"\0\0"  # No TXT record, so no way in.


@fuzz
@given(st.binary(max_size=40) | joined("a.test", " ", "443", "0", "99999", "\n").map(str.encode))
def test_a_preamble_is_read_back_exactly_or_refused(fields):
    with contextlib.suppress(ValueError):
        encoded = preamble.decode(fields).encode()
        assert encoded[preamble.PREFIX_SIZE :] == fields
        assert preamble.length_after(encoded[: preamble.PREFIX_SIZE]) == len(fields)


@fuzz
@given(
    st.lists(st.binary(max_size=20) | st.sampled_from([b"\x1f\x8b\x08", b"\\ud800", b"%", b"\\"]))
)
def test_no_noise_hides_a_secret_that_follows_it(pieces):
    detector = Detector()
    detector.set_values({b"correct horse": "it"})
    scan = Scan(detector)
    assert [scan.feed(piece) for piece in [*pieces, b"correct ", b"horse"]][-1] == "it"
