"""A TLS server that costs little, and answers 200 only to the real key."""

import asyncio
import ssl
import sys
import time

import httptools
import uvloop

PORT, CERTIFICATE, KEY = sys.argv[1:]
EXPECTED = f"Bearer {KEY}".encode()
EVENTS, APART = 15, 0.2


class Server(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url, self.status = url, b"401 Unauthorized"

    def on_header(self, _name, value):
        if value == EXPECTED:
            self.status = b"200 OK"

    def on_message_complete(self):
        head = b"HTTP/1.1 %b\r\nContent-Type: " % self.status
        if self.url != b"/events":
            self.transport.write(
                head + b'application/json\r\nContent-Length: 11\r\n\r\n{"ok":true}'
            )
            return
        self.transport.write(head + b"text/event-stream\r\nConnection: close\r\n\r\n")
        later = asyncio.get_running_loop().call_later
        for number in range(1, EVENTS + 1):
            later(number * APART, lambda: self.transport.write(b"data: %f\n\n" % time.time()))
        later((EVENTS + 1) * APART, self.transport.close)


async def serve():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE)
    server = await asyncio.get_running_loop().create_server(Server, "127.0.0.1", int(PORT), ssl=tls)
    await server.serve_forever()


uvloop.run(serve())
