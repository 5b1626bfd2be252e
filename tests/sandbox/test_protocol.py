"""The host against a guest that sends invalid messages or random bytes."""

import socket
import threading
from contextlib import contextmanager, suppress
from itertools import islice
from types import SimpleNamespace
from typing import get_args

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from midwatch.model.errors import SandboxLost
from midwatch.model.files.entry import Entry
from midwatch.sandbox import control_channel
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.types import Ask, FileChanged
from midwatch.sandbox_image import layout, protocol
from midwatch.sandbox_image.protocol import Data, Done, End, Hello, Item, Skipped
from midwatch.sandbox_image.wire import Channel, encode

HELLO = encode(Hello(protocol.VERSION, "gvisor"))
SEEDED = settings(
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def guest(tmp_path_factory):
    """`with guest(reply) as sandbox`: the host's real driver, whose guest sends those bytes."""
    folder = tmp_path_factory.mktemp("s")
    running = SimpleNamespace(state=lambda: {"Running": True})

    @contextmanager
    def guest(reply, hello=HELLO, hang_up=True):
        sandbox = Sandbox("id", running, folder, None)
        data = reply if isinstance(reply, bytes) else b"".join(map(encode, reply))
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(folder / layout.CONTROL_SOCKET))
            connection.sendall(hello + data)
            if hang_up:
                connection.shutdown(socket.SHUT_WR)
            try:
                yield sandbox
            finally:
                sandbox.detach()

    return guest


def a_file(path=b"a", **changes):
    return Item(path, "file", 0o644, 0, 1)._replace(**changes)


def listing(sandbox):
    return list(sandbox.list_files())


def reading(sandbox):
    return [(entry, b"".join(chunks)) for entry, chunks in sandbox.read_files([b"a", b"b"])]


def following(sandbox):
    return list(sandbox.events(0))


def watching(sandbox):
    return list(islice(sandbox.watch(), 50))


BAD_PATHS = [b"", b"/etc/passwd", b"../x", b"a/../../x", b"./a", b"a//b", b"a\0b", b"n" * 256]


@pytest.mark.parametrize(
    ("request_", "reply", "message"),
    [
        *((listing, [a_file(path)], "invalid path") for path in BAD_PATHS),
        (listing, [Skipped(b"../x", "fifo")], "invalid path"),
        (watching, [protocol.Finished([b"../x"])], "invalid path"),
        (listing, [a_file(size=-1)], "invalid file"),
        (listing, [a_file(mode=0o4755)], "invalid file"),
        (listing, [a_file(mtime_ns=2**63)], "invalid file"),
        (listing, [a_file(kind="device")], "invalid file"),
        (listing, [a_file(sha256=b"short")], "invalid file"),
        (listing, [a_file(), a_file()], "not form a tree"),
        (listing, [a_file(b"missing/a")], "not form a tree"),
        (listing, [Item(b"l", "link", 0o777, 0, target=b"/"), a_file(b"l/a")], "not form a tree"),
        (reading, [a_file(b"other"), Data(b"x"), End()], "not asked for"),
        (reading, [a_file(), Data(b"x"), End()] * 2, "not asked for"),
        (reading, [a_file(), Data(b"xx"), End()], "size differs"),
        (reading, [a_file(), End()], "size differs"),
        (following, [protocol.Output(3, b"x")], "invalid Output"),
        (following, [protocol.Usage(-1)], "invalid Usage"),
        (following, [protocol.Exited(2**40)], "invalid Exited"),
        (following, [protocol.Ask(1, "bulk_delete", "", [])], "unknown gate"),
        (following, [protocol.Ask(1, "install", "", [])] * 2, "invalid Ask"),
        (following, [protocol.Ask(protocol.MAX_ASKS + 1, "install", "", [])], "invalid Ask"),
        (following, [protocol.Failed("\x1b[2J")], r"failed \(\\x1b\[2J\)"),
    ],
)
def test_an_invalid_reply_loses_the_sandbox(guest, request_, reply, message):
    with guest([*reply, Done()]) as sandbox, pytest.raises(SandboxLost, match=message):
        request_(sandbox)


def test_a_huge_message_is_refused_before_it_is_read(guest):
    with guest(b"\x04\xff\xff\xff\xff") as sandbox, pytest.raises(SandboxLost, match="oversized"):
        listing(sandbox)


def test_another_version_is_refused(guest):
    newer = encode(Hello(protocol.VERSION + 1, "gvisor"))
    with guest([Done()], newer) as sandbox, pytest.raises(SandboxLost, match="another version"):
        sandbox.set_token("t")


@pytest.mark.parametrize("hello", [HELLO, b""])
def test_an_unresponsive_guest_times_out(guest, monkeypatch, hello):
    monkeypatch.setattr(control_channel, "_RESPONSE_TIMEOUT", 0.2)
    with (
        guest(b"", hello, hang_up=False) as sandbox,
        pytest.raises(SandboxLost, match="stopped responding"),
    ):
        listing(sandbox)


def test_a_guest_cannot_delay_a_stop_with_busy_messages(guest, monkeypatch):
    monkeypatch.setattr(control_channel, "_RESPONSE_TIMEOUT", 0)
    busy = [*[protocol.Busy()] * 1000, Done()]
    with guest(busy) as sandbox, pytest.raises(SandboxLost, match="stopped responding"):
        sandbox.stop_job(0)


def test_a_gate_request_has_its_token_redacted_and_control_characters_escaped(guest):
    detail = "curl -H eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJ4In0.c2ln-_ \x1b[2J"
    with guest([protocol.Ask(1, "command", detail, []), protocol.Exited(0)]) as sandbox:
        assert Ask(1, "command", r"curl -H [token] \x1b[2J") in following(sandbox)


_WORDS = st.sampled_from(["file", "folder", "link", "command"]) | st.text(
    st.characters(codec="utf-8", exclude_characters="\0"), max_size=8
)
_PATHS = st.sampled_from([b"", b"a", b"b", b"a/b", b"..", b"a/../b", b"/", b"\xff", b"h" * 32])
_NUMBERS = st.integers(0, 2) | st.integers()
_FIELDS = {int: _NUMBERS, bool: st.booleans(), bytes: _PATHS, str: _WORDS}
_FIELDS |= {list[kind]: st.lists(_FIELDS[kind], max_size=3) for kind in (int, bytes, str)}
MESSAGES = st.one_of(
    st.builds(kind, *(_FIELDS[field] for field in kind.__annotations__.values()))
    for kind in get_args(protocol.Message)
)
VALID = st.sampled_from(
    [
        (listing, [Item(b"d", "folder", 0o755, 0), a_file(b"d/a"), Skipped(b"p", "fifo"), Done()]),
        (reading, [a_file(), Data(b"x"), End(), a_file(b"b", size=0), End(), Done()]),
        (following, [protocol.Output(1, b"x"), protocol.Usage(1), protocol.Exited(0)]),
        (watching, [protocol.Finished([b"a", b"d/b"])] * 50),
    ]
)


@SEEDED
@given(st.lists(MESSAGES, max_size=5), st.integers(1, 40))
def test_messages_decode_however_the_stream_is_split(messages, piece):
    data = b"".join(map(encode, messages))
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def send():
        for at in range(0, len(data), piece):
            theirs.send(data[at : at + piece])

    with Channel(ours, 2**20) as channel, theirs:
        (sender := threading.Thread(target=send)).start()
        received = [channel.receive() for _ in messages]
        sender.join()
    assert [(type(m), m) for m in received] == [(type(m), m) for m in messages]


@SEEDED
@given(
    VALID,
    st.lists(st.tuples(st.integers(0, 5), MESSAGES), max_size=2),
    st.lists(st.tuples(st.integers(0, 150), st.binary(max_size=3)), max_size=2),
)
def test_a_corrupted_reply_gives_valid_values_or_loses_the_sandbox(guest, valid, extras, flips):
    request, reply = valid[0], list(valid[1])
    for at, message in extras:
        reply.insert(at, message)
    data = bytearray(b"".join(map(encode, reply)))
    for at, noise in flips:
        data[at : at + 1] = noise
    results = []
    with guest(bytes(data)) as sandbox, suppress(SandboxLost, FileChanged):
        results = request(sandbox)
    assert results or extras or flips
    for result in results:
        if isinstance(result, Entry):
            assert not {b"", b".", b".."} & set(result.path.split(b"/"))
        elif isinstance(result, tuple):
            assert result[0].path in (b"a", b"b")
            assert result[0].size == len(result[1])
