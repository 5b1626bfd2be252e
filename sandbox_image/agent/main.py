"""The agent's entry point and request handlers."""

import os
import socket
import sys
import threading
import time

from midwatch.sandbox_image import layout, network, protocol
from midwatch.sandbox_image.agent import transfer, trust
from midwatch.sandbox_image.agent.events import Events
from midwatch.sandbox_image.agent.folder import Folder
from midwatch.sandbox_image.agent.job import Job
from midwatch.sandbox_image.protocol import Done, Failed, Hello, Message
from midwatch.sandbox_image.wire import Channel, ProtocolError

_RECONNECT_INTERVAL = 0.1
_MAX_MESSAGE_BYTES = 2**30


class Agent:
    """Handles requests. Rarely used modules are imported lazily, since imports slow every start."""

    def __init__(self) -> None:
        self._token = ""
        self._workspace = Folder(layout.WORKSPACE, layout.JOB_ID)
        self._events = Events()
        self._job = Job(self._events)
        self._network = network.start(
            f"{layout.SOCKETS}/{layout.GATEWAY_SOCKET}", lambda: self._token
        )

    def serve(self, channel: Channel, request: Message) -> None:
        with channel:
            try:
                try:
                    reply: Message = Done(self._handle(channel, request) is not False)
                except (OSError, ValueError) as error:
                    reply = Failed(str(error))
                channel.send(reply)
            except ProtocolError:
                pass  # The host retries if it needs to.

    def _handle(self, channel: Channel, request: Message) -> bool | None:
        match request:
            case protocol.SetToken(token):
                self._token = token
                _write(layout.TOKEN_FILE, token)
            case protocol.Start():
                self._job.start(request, self._prepare)
            case protocol.Follow(offset):
                self._events.follow(channel, offset)
            case protocol.Acknowledge(offset):
                self._events.acknowledge(offset)
            case protocol.Answer():
                self._events.answer(request)
            case protocol.Input():
                self._job.type(request)
            case protocol.Stop(grace_ms):
                self._job.stop(grace_ms / 1000, lambda: channel.send(protocol.Busy()))
            case protocol.Busy():
                pass
            case _:
                return self._handle_files(channel, request)
        return None

    def _handle_files(self, channel: Channel, request: Message) -> bool | None:
        match request:
            case protocol.PutFiles("skill"):
                transfer.receive_all(channel, Folder(layout.SKILL, 0))
            case protocol.PutFiles("notes"):
                transfer.receive_all(channel, Folder(layout.NOTES, 0))
            case protocol.PutFiles("workspace"):
                transfer.receive_all(channel, self._workspace)
            case protocol.ListFiles(max_bytes):
                transfer.send_listing(channel, self._workspace, max_bytes)
            case protocol.ReadFiles(paths):
                transfer.send_files(channel, self._workspace, paths)
            case protocol.Protect():
                from midwatch.sandbox_image.agent.mounts import protect

                self._workspace = protect(self._workspace, request)
            case protocol.Replace():
                from midwatch.sandbox_image.agent.live import replace

                return replace(channel, self._workspace, request)
            case protocol.Watch():
                from midwatch.sandbox_image.agent.live import watch

                watch(channel, self._workspace, lambda: self._job.started_ns)
            case _:
                raise ValueError(f"{type(request).__name__} is not a request")
        return None

    def _prepare(self, start: protocol.Start) -> None:
        self._network.listen(start.ports)
        if start.ca_pem:
            _write(layout.CA_FILE, start.ca_pem)
            trust.add(start.ca_pem)


def main() -> None:
    host_timeout = int(sys.argv[1])
    os.umask(0o022)
    os.chdir("/")
    os.unlink(layout.TMP_MARKER)
    _write("/etc/resolv.conf", "nameserver 127.0.0.1\n")
    _write("/etc/hosts", f"127.0.0.1 localhost {os.uname().nodename}\n::1 localhost\n")
    agent = Agent()
    # Count failures instead of reading the clock, which keeps running while a sandbox is paused.
    failures = 0
    while failures * _RECONNECT_INTERVAL < host_timeout:
        if received := _await_request():
            failures = 0
            threading.Thread(target=agent.serve, args=received, daemon=True).start()
        else:
            failures += 1
            time.sleep(_RECONNECT_INTERVAL)
    print("Timed out waiting for the host.", file=sys.stderr, flush=True)
    os._exit(1)


def _await_request() -> tuple[Channel, Message] | None:
    connection = socket.socket(socket.AF_UNIX)
    channel = Channel(connection, _MAX_MESSAGE_BYTES)
    try:
        connection.connect(f"{layout.SOCKETS}/{layout.CONTROL_SOCKET}")
        channel.send(Hello(protocol.VERSION, f"{os.uname().release} {os.uname().version}"))
        return channel, channel.receive()
    except (OSError, ProtocolError):
        channel.close()
        return None


def _write(path: str, text: str) -> None:
    """Write atomically, since the job may read the file at any moment."""
    temp = f"{path}.{threading.get_ident()}"
    with open(temp, "wb") as file:
        file.write(text.encode())
    os.replace(temp, path)
