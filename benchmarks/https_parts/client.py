"""Runs in the sandbox. It does as little as a client can, so that the proxy is what is timed."""

import json
import os
import select
import socket
import ssl
import sys
import time
import urllib.request

HOST = os.environ["HOST"]
BODY = b'{"query": "status of the nightly report", "limit": 10}'


def rate(seconds):
    request = (
        f"POST /v1/search HTTP/1.1\r\nHost: {HOST}\r\nUser-Agent: bench/1.0\r\nAccept: */*\r\n"
        f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(BODY)}\r\n\r\n"
    ).encode() + BODY
    tls, poller, socks, replies = ssl.create_default_context(), select.epoll(), {}, {}
    for _ in range(16):
        sock = tls.wrap_socket(socket.create_connection((HOST, 443)), server_hostname=HOST)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        socks[sock.fileno()], replies[sock.fileno()] = sock, b""
        poller.register(sock, select.EPOLLIN)
    start, done = time.monotonic(), 0
    for sock in socks.values():
        sock.sendall(request)
    while (elapsed := time.monotonic() - start) < float(seconds):
        for fd, _ in poller.poll(1):
            replies[fd] += socks[fd].recv(65536)
            assert replies[fd].startswith(b"HTTP/1.1 200"), replies[fd]
            if replies[fd].endswith((b"}", b"\r\n0\r\n\r\n")):
                done, replies[fd] = done + 1, b""
                socks[fd].sendall(request)
    return done / elapsed


def events():
    """How many milliseconds after the server wrote it each event is read here."""
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    with urllib.request.urlopen(urllib.request.Request(f"https://{HOST}/events", headers=key)) as r:
        return [1000 * (time.time() - float(line[5:])) for line in r if line.strip()]


def tokens():
    """The same for the tokens of a model's answer, which the gateway meters and records."""
    said = [{"role": "user", "content": "What time is it?"}]
    body = json.dumps({"model": "gpt-4o-mini", "stream": True, "messages": said}).encode()
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    request = urllib.request.Request(f"https://{HOST}/v1/chat/completions", body, key)
    with urllib.request.urlopen(request) as reply:
        read = [(time.time(), line[5:]) for line in reply if line.strip()]
    return [
        1000 * (at - float(json.loads(data)["choices"][0]["delta"]["content"])) for at, data in read
    ]


print({"rate": rate, "events": events, "tokens": tokens}[sys.argv[1]](*sys.argv[2:]))
