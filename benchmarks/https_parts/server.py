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
TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": "%f "}}]}\n\n'
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 15}}\n\n'
STREAMS = {b"/events": (b"data: %f\n\n", b""), b"/v1/chat/completions": (TOKEN, USAGE)}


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
        if self.url not in STREAMS:
            self.transport.write(
                head + b'application/json\r\nContent-Length: 11\r\n\r\n{"ok":true}'
            )
            return
        self.transport.write(head + b"text/event-stream\r\nConnection: close\r\n\r\n")
        event, ending = STREAMS[self.url]
        later = asyncio.get_running_loop().call_later
        for number in range(1, EVENTS + 1):
            later(number * APART, lambda: self.transport.write(event % time.time()))
        later((EVENTS + 0.5) * APART, self.transport.write, ending)
        later((EVENTS + 1) * APART, self.transport.close)


async def serve():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE)
    server = await asyncio.get_running_loop().create_server(Server, "127.0.0.1", int(PORT), ssl=tls)
    await server.serve_forever()


uvloop.run(serve())
