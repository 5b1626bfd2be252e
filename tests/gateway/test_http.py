"""HTTP as clients and servers use it, through the gateway."""

import hashlib
import queue
import socket
import struct
import threading
import tracemalloc

import pytest
from websockets.sync.client import connect

from midwatch.gateway.session import Limits
from midwatch.model.units import MiB
from tests.gateway.guest import TIMEOUT, read_all
from tests.gateway.servers import echoing_websocket
from tests.support import eventually

HOST = b"Host: api.example.test\r\n"


def read_head(peer):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := peer.recv(1)):
        head += byte
    return head


def answering(*replies, heads=None):
    """A server that gives these replies on each connection, and then closes it."""

    def handle(peer):
        for reply in replies:
            head = read_head(peer)
            if heads is not None:
                heads.append(head)
            peer.sendall(reply)

    return handle


def test_the_server_gets_the_request_as_it_was_sent(job, api):
    heads = []
    reply = b"HTTP/1.1 201 Made\r\nset-COOKIE: a\r\nSet-Cookie: b\r\nContent-Length: 2\r\n\r\nok"
    api.serve_tcp(answering(reply, heads=heads))
    sent = (
        b"GET /a/./%7Eb//c?q=%2f+x HTTP/1.1\r\nx-oNe: 1\r\nHost: API.example.test.\r\nX-One: \r\n"
    )
    sock = job(allow=["*.example.test"]).dial(api.name)
    sock.sendall(sent + b"Connection: close\r\n\r\n")
    assert read_all(sock) == reply.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
    assert heads == [sent + b"\r\n"]


def test_connections_are_kept_on_both_sides_but_never_shared_between_runs(job, api):
    threads = []  # The server has one for each connection.
    api.serve(lambda request: threads.append(threading.current_thread()) or request.body + b"!")
    guest = job(allow=[api.name])
    client = guest.connect(api.url)
    assert guest.post(api.url, b"a", over=client).body == b"a!"
    assert not client.sock.session.has_ticket  # One can stall a client with two threads.
    assert guest.request("HEAD", api.url, over=client).headers["Content-Length"] == "1"
    assert guest.post(api.url, iter([b"b", b"c"]), over=client).body == b"bc!"
    assert guest.get(api.url, {"Connection": "close"}).body == b"!"
    assert guest.get(api.url).body == b"!"
    assert len(set(threads)) == 1
    job(allow=[api.name]).get(api.url)
    assert len(set(threads)) == 2


def test_pipelined_requests_are_each_decided_on(job, api):
    api.serve(lambda request: request.target)
    sock = job(allow=[f"{api.name}/ok/*"]).dial(api.name)
    targets = {b"/ok/1": b"", b"/no": b"", b"/ok/2": b"Connection: close\r\n"}
    sock.sendall(
        b"".join(b"GET %b HTTP/1.1\r\n%b%b\r\n" % (t, HOST, h) for t, h in targets.items())
    )
    assert [reply[:3] for reply in read_all(sock).split(b"HTTP/1.1 ")[1:]] == [
        b"200",
        b"403",
        b"200",
    ]
    assert [request.target for request in api.requests] == ["/ok/1", "/ok/2"]


def test_each_event_arrives_before_the_server_sends_the_next(job, api):
    received = queue.Queue()

    def events():
        for number in range(3):
            yield b"data: %d\n" % number
            received.get(timeout=TIMEOUT)

    api.serve(lambda request: (200, {"Content-Type": "text/event-stream"}, events()))
    response = job(allow=[api.name]).begin("GET", api.url)
    for number in range(3):
        assert response.readline() == b"data: %d\n" % number
        received.put(number)
    assert response.read() == b""


def test_large_bodies_pass_both_ways_in_bounded_memory(job, api):
    block, count = hashlib.shake_256(b"seed").digest(MiB), 64
    expected, uploaded = hashlib.sha256(), hashlib.sha256()

    def handle(peer):
        read_head(peer)
        left = count * MiB
        while left:
            uploaded.update(piece := peer.recv(min(left, MiB)))
            left -= len(piece)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (count * MiB))
        for _ in range(count):
            peer.sendall(block)
            expected.update(block)
        peer.recv(1)

    api.serve_tcp(handle)
    guest = job(allow=[api.name])
    tracemalloc.start()
    try:
        response = guest.begin("PUT", api.url, [block] * count, {"Content-Length": count * MiB})
        downloaded = hashlib.file_digest(response, "sha256")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    run = guest.finish()
    eventually(lambda: uploaded.digest() == downloaded.digest() == expected.digest())
    assert peak < 24 * MiB
    assert 2 * count * MiB < run.egress_bytes < 2 * count * MiB + 1000


def test_a_long_chunked_upload_arrives_whole(job, api):
    api.serve(lambda request: hashlib.sha256(request.body).hexdigest())
    pieces = [b"%07d," % number * 5000 for number in range(60)]
    reply = job(allow=[api.name]).post(api.url, iter(pieces))
    assert reply.text == hashlib.sha256(b"".join(pieces)).hexdigest()


def test_a_body_is_asked_for_only_if_the_request_is_allowed(job, api):
    api.serve(lambda request: request.body)
    guest = job(allow=[f"{api.name}/ok"])
    head = b"PUT %b HTTP/1.1\r\n" + HOST + b"Expect: 100-continue\r\nContent-Length: 2\r\n"
    allowed, denied = guest.dial(api.name), guest.dial(api.name)
    allowed.sendall(head % b"/ok" + b"Connection: close\r\n\r\n")
    assert read_head(allowed) == b"HTTP/1.1 100 Continue\r\n\r\n"
    allowed.sendall(b"hi")
    assert read_all(allowed).endswith(b"\r\n\r\nhi")
    denied.sendall(head % b"/no" + b"\r\n")
    assert read_all(denied).startswith(b"HTTP/1.1 403")


def test_a_client_that_sends_before_it_reads_still_sees_the_answer(job, api):
    def refuse_early(peer):
        read_head(peer)
        peer.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        read_all(peer)

    api.serve_tcp(refuse_early)
    guest = job(allow=[f"{api.name}/ok"])
    assert guest.post(f"{api.url}/no", bytes(8 * MiB)).status == 403
    assert guest.post(f"{api.url}/ok", bytes(8 * MiB)).status == 413


def test_old_and_odd_peers_work(job, api):
    heads = []
    hints = b"HTTP/1.1 103 Early Hints\r\n\r\n"
    api.serve_tcp(answering(hints + b"HTTP/1.0 200 OK\r\n\r\nto the end", heads=heads), 80)
    api.serve(lambda request: request.body)
    guest = job(allow=["*"])
    assert guest.get(f"http://{api.name}/").body == b"to the end"
    old = guest.dial(api.name, 80)
    old.sendall(b"GET / HTTP/1.0\r\n\r\n")
    old.shutdown(socket.SHUT_WR)
    assert read_all(old).endswith(b"\r\n\r\nto the end")
    assert HOST in heads[-1]
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert guest.post(api.url, b"kept", offer).body == b"kept"
    assert "Upgrade" not in api.requests[-1].headers


def test_a_request_is_sent_again_only_if_that_is_harmless(job, api):
    heads = []
    api.serve_tcp(answering(b"HTTP/1.1 204 No Content\r\n\r\n", b"", heads=heads))
    guest = job(allow=[api.name])
    assert [guest.get(api.url).status for _ in range(2)] == [204, 204]
    assert guest.post(api.url, b"").status == 502
    assert [head.split()[0] for head in heads] == [b"GET", b"GET", b"GET", b"POST"]


def test_a_reply_that_breaks_off_never_looks_whole(job, api):
    api.serve_tcp(answering(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"))
    sock = job(allow=[api.name]).dial(api.name)
    sock.sendall(b"GET / HTTP/1.1\r\n" + HOST + b"\r\n")
    assert not read_all(sock).endswith(b"0\r\n\r\n")


def test_an_upstream_failure_says_what_failed_and_is_not_a_denial(job, api, other):
    other.serve()
    api.serve_tcp(
        answering(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n"), 80
    )
    guest = job(allow=["*"])
    for url, message in {
        "https://impostor.test/": "certificate of impostor.test is not trusted",
        api.url: "connection refused",
        f"http://{api.name}/": "Content-Length",
        "https://unknown.test/": "does not resolve",
    }.items():
        reply = guest.get(url)
        assert (reply.status, message in reply.text, "127.0.0.1" in reply.text) == (
            502,
            True,
            False,
        )
    assert other.requests == []
    assert guest.finish().egress_denied == 0


def test_ambiguous_requests_are_refused(job, api):
    api.serve()
    guest = job(allow=[api.name])
    post, chunked = b"POST / HTTP/1.1\r\n" + HOST, b"Transfer-Encoding: chunked\r\n"
    cases = {
        post + b"Content-Length: 5\r\n" + chunked + b"\r\n0\r\n\r\n": 400,
        post + chunked + b"Content-Length: 5\r\n\r\n0\r\n\r\n": 400,
        post + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab": 400,
        post + b"Content-Length: +1\r\n\r\na": 400,
        post + b"Content-Length : 1\r\n\r\na": 400,
        post + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n": 400,
        post + chunked + chunked + b"\r\n0\r\n\r\n": 400,
        post + chunked + b"\r\n1\r\nabc\r\n0\r\n\r\n": 400,
        post + b"A: b\nContent-Length: 1\r\n\r\na": 400,
        post + b"A: b\r\n Content-Length: 1\r\n\r\n": 400,
        post.replace(b"1.1", b"1.0") + chunked + b"\r\n0\r\n\r\n": 400,
        b"GET https://other.test/ HTTP/1.1\r\n" + HOST + b"\r\n": 400,
        b"CONNECT other.test:443 HTTP/1.1\r\n" + HOST + b"\r\n": 400,
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n": 400,
        post + b"A: " + b"a" * 70_000 + b"\r\n\r\n": 431,
        post + b"A: " + b"a" * 70_000: 431,
        post + b"Host: other.test\r\nConnection: close\r\n\r\n": 403,
        b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n": 403,
    }
    for request, status in cases.items():
        sock = guest.dial(api.name)
        sock.sendall(request)
        assert read_all(sock)[9:12] == b"%d" % status, request[:200]
    assert api.requests == []


def test_a_websocket_works_with_a_placeholder_in_its_handshake(job, api, secret):
    real = secret("LIVE_KEY", api.name)
    guest = job(allow=[f"wss://{api.name}/live"], secrets=["LIVE_KEY"])
    sock = guest.dial(api.name, tls=False)
    headers = {"Authorization": f"Bearer {guest.env['LIVE_KEY']}"}
    url = f"wss://{api.name}/live"
    with (
        echoing_websocket(api) as keys,
        connect(url, sock=sock, ssl=guest.tls, additional_headers=headers, proxy=None) as peer,
    ):
        assert peer.recv(TIMEOUT) == "hello"
        peer.send("x" * 300_000)
        assert peer.recv(TIMEOUT) == "x" * 300_000
    assert keys == [f"Bearer {real}"]


def test_raw_tcp_goes_only_where_it_is_allowed(job, api, other):
    def greet_and_count(peer):
        peer.sendall(b"ready\n")
        peer.sendall(b"%d" % len(read_all(peer)))

    api.serve_tcp(greet_and_count, 5432)
    other.serve_tcp(greet_and_count, 5432)
    guest = job(allow=[f"tcp://{api.name}:5432", other.name])
    sock = guest.dial(api.name, 5432)
    assert sock.recv(6) == b"ready\n"
    sock.sendall(bytes(3 * MiB))
    sock.shutdown(socket.SHUT_WR)
    assert read_all(sock) == b"%d" % (3 * MiB)
    assert read_all(guest.dial(other.name, 5432)) == b""
    guest.finish()
    assert [denial["allow"] for denial in guest.denials] == ["tcp://other.test:5432"]
    assert 5432 in guest.network.ports


def test_the_upstream_connection_is_closed_when_the_job_disconnects(job, api):
    released = threading.Event()

    def stall(peer):
        read_head(peer)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n")
        read_all(peer)
        released.set()

    api.serve_tcp(stall)
    sock = job(allow=[api.name]).dial(api.name)
    sock.sendall(b"GET / HTTP/1.1\r\n" + HOST + b"\r\n")
    read_head(sock)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
    assert released.wait(TIMEOUT)


@pytest.mark.parametrize("limits", [Limits(connections=2)])
def test_a_sandbox_at_its_limit_of_connections_waits_and_no_other_does(job, api):
    api.serve(port=80)
    greedy, modest = job(allow=["*"]), job(allow=["*"])
    first, _, third = (greedy.dial(api.name, 80) for _ in range(3))
    third.sendall(b"GET /third HTTP/1.0\r\n\r\n")
    assert modest.get(f"http://{api.name}/modest").status == 200
    assert [request.target for request in api.requests] == ["/modest"]
    first.close()
    assert read_all(third).endswith(b"ok")


@pytest.mark.parametrize("limits", [Limits(head_seconds=1, idle_seconds=1)])
def test_idle_connections_are_closed(job, api):
    api.serve_tcp(read_all, 80)
    guest = job(allow=["*"])
    socks = [guest.dial(api.name, 80) for _ in range(3)]
    socks[1].sendall(b"GET / HTTP/1.1\r\nHo")
    socks[2].sendall(b"GET / HTTP/1.1\r\n" + HOST + b"\r\n")
    assert [read_all(sock) for sock in socks] == [b""] * 3
