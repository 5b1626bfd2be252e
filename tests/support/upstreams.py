"""Servers on loopback that a job reaches by a `.test` name.

The gateway's map of names is fixed when a stack starts, so the names and their ports are set aside
first, and each test then takes one and says what answers there.
"""

import select
import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from email.message import Message
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from itertools import chain

from midwatch.stack.ports import LOOPBACK
from tests.support.authority import Authority

PORTS = (443, 80, 5432)
MAIL_PORTS = (465, 587, 143, 993)
_TLS_PORTS = (443, 465, 993)
_HOSTS = 80


@dataclass(frozen=True)
class Received:
    method: str
    target: str
    headers: Message
    body: bytes


class Upstreams:
    def __init__(self, folder):
        self.authority = Authority(folder)
        self._hosts = [Host(f"host{n}.upstream.test", self.authority) for n in range(_HOSTS)]
        self._unused = iter([*self._hosts])
        self.mail = Host("mail.upstream.test", self.authority, MAIL_PORTS)  # For one test.
        self._hosts.append(self.mail)

    @cached_property
    def settings(self):
        mapped = {
            f"{host.name}:{port}": f"{LOOPBACK}:{listener.getsockname()[1]}"
            for host in self._hosts
            for port, listener in host.sockets.items()
        }
        return {"egress_hosts": mapped, "egress_ca_file": self.authority.file}

    def host(self):
        """A name that no other test uses. Nothing answers there yet."""
        return next(self._unused)

    def close(self):
        for host in self._hosts:
            host.close()


class Host:
    def __init__(self, name, authority, ports=PORTS):
        self.name = name
        self.url = f"https://{name}"
        self.requests = []
        self.sockets = {port: socket.socket() for port in ports}  # Bound, for any kind of server.
        self._authority = authority
        for listener in self.sockets.values():
            listener.bind((LOOPBACK, 0))

    @cached_property
    def tls(self):
        return self._authority.server_context(self.name)

    @property
    def certificate(self):
        """A file with a certificate for this host, and its key."""
        return self._authority.issue(self.name)

    def serve(self, answer=lambda request: "ok", port=443):
        """HTTPS on 443, HTTP elsewhere. Each request is added to `requests`.

        `answer(request)` gives a body, or `(status, headers, body)`. A body is text, bytes, or an
        iterator of bytes, each of which is sent as it comes.
        """
        return self.serve_tcp(lambda peer: _Http(peer, self.requests, answer), port)

    def forward(self, local_port, port=443, on_data=lambda data: None):
        """Proxy to another server on loopback, terminating TLS on 443, 465 and 993."""

        def relay(peer):
            with socket.create_connection((LOOPBACK, local_port)) as backend:
                _relay(peer, backend, on_data)

        return self.serve_tcp(relay, port)

    def serve_tcp(self, handle, port=443):
        """Call `handle(socket)` in a thread for each connection, inside TLS on 443, 465 and 993."""
        listener, tls = self.sockets[port], self.tls if port in _TLS_PORTS else None
        listener.listen(256)

        def serve_connection(peer):
            with suppress(OSError), ExitStack() as exits:
                exits.enter_context(peer).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                handle(exits.enter_context(tls.wrap_socket(peer, True)) if tls else peer)

        def accept():
            with suppress(OSError):
                while True:
                    threading.Thread(target=serve_connection, args=listener.accept()[:1]).start()

        threading.Thread(target=accept, daemon=True).start()
        return self

    def close(self):
        for listener in self.sockets.values():
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # Closing alone does not end an accept.
            listener.close()


def _relay(one, other, on_data):
    ends = {one: other, other: one}
    while True:
        for source in select.select(ends, [], [])[0]:
            # Larger than a TLS record, so no data stays in the TLS buffer where select misses it.
            if not (data := source.recv(65536)):
                return
            on_data(data)
            ends[source].sendall(data)


class _Http(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, peer, requests, answer):
        self._requests, self._answer = requests, answer
        super().__init__(peer, (LOOPBACK, 0), None)

    def do_GET(self):
        request = Received(self.command, self.path, self.headers, self._body())
        self._requests.append(request)
        reply = self._answer(request)
        status, headers, body = reply if isinstance(reply, tuple) else (200, {}, reply)
        body = body.encode() if isinstance(body, str) else body
        whole = isinstance(body, bytes)
        framing = {"Content-Length": len(body)} if whole else {"Transfer-Encoding": "chunked"}
        self.send_response(status)
        for name, value in (framing | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if whole:
            self.wfile.write(body)
        else:
            for chunk in chain(filter(None, body), [b""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    def log_message(self, *_):
        pass

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(body)
