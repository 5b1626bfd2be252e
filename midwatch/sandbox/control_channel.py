"""The host's end of a sandbox's control socket."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from midwatch.model.errors import SandboxLost
from midwatch.model.text.escape import visible
from midwatch.sandbox_image import protocol
from midwatch.sandbox_image.protocol import Busy, Done, Failed, Hello, Message
from midwatch.sandbox_image.wire import Channel, ProtocolError

POLL_INTERVAL = 0.1  # No call on a socket blocks for longer.
_RESPONSE_TIMEOUT = 90  # Seconds. Generous, since a job that uses all the CPU slows its guest.
_MAX_MESSAGE_BYTES = 2 * protocol.CHUNK


class ControlChannel:
    """Accepts the guest's connections, and uses one for each request.

    `alive` returns whether the guest is still running. While `paused` is set, nothing times out.
    """

    def __init__(self, path: Path, alive: Callable[[], bool]) -> None:
        self._alive = alive
        self._accepting = threading.Lock()
        self._pending: Channel | None = None
        self._hello_received = False
        self._polls = 0
        self._timeouts = 0
        self._closed = False
        self.paused = False
        self.kernel = ""
        path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(str(path))
            self._listener.listen(4)
        except OSError:
            self._listener.close()
            raise
        self._listener.settimeout(POLL_INTERVAL)

    def close(self) -> None:
        self._closed = True
        with self._accepting:
            self._listener.close()
            if self._pending:
                self._pending.close()

    def wait_ready(self) -> None:
        """Wait until the guest has connected, and keep that connection for the first request."""
        with self._accepting, as_sandbox_lost():
            while not self.kernel:
                self._handshake()

    def responds(self) -> bool:
        """Whether the guest answers within about two poll intervals."""
        with suppress(ProtocolError):
            if channel := self._take():
                with channel:
                    channel.send(Busy())
                    return isinstance(channel.poll(), Done)
        time.sleep(POLL_INTERVAL)
        return False

    @contextmanager
    def request(self, message: Message) -> Iterator[Channel]:
        with as_sandbox_lost():
            while (channel := self._take()) is None:
                pass
            with channel:
                channel.send(message)
                yield channel

    def call(self, message: Message, duration: float = 0) -> None:
        """Send a short request. A deadline stops the guest from stalling it with `Busy`."""
        with self.request(message) as channel:
            deadline = time.monotonic() + duration + _RESPONSE_TIMEOUT
            while not isinstance(_raise_if_failed(channel.poll()), Done):
                if self.paused:
                    deadline = time.monotonic() + duration + _RESPONSE_TIMEOUT
                elif time.monotonic() > deadline:
                    raise ProtocolError("stopped responding")

    def stream(self, message: Message) -> Iterator[Message | None]:
        """Yield the replies to a long-running request, and None for each poll without one."""
        with as_sandbox_lost():
            while (channel := self._take()) is None:
                yield None
            with channel:
                channel.send(message)
                channel.on_timeout = lambda: self._check_timeout(0)
                while True:
                    yield _raise_if_failed(channel.poll())

    def _take(self) -> Channel | None:
        if not self._accepting.acquire(timeout=POLL_INTERVAL):
            return None
        try:
            if not (self._pending and self._hello_received) and not self._handshake():
                return None
            channel, self._pending = self._pending, None
            return channel
        finally:
            self._accepting.release()

    def _handshake(self) -> bool:
        """Poll once for a new connection or its `Hello`. True once the `Hello` has arrived."""
        self._check_timeout(self._timeouts)
        if self._pending is None:
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                self._timeouts = 0 if self.paused else self._timeouts + 1
                self._polls += 1
                if self._polls % 5 == 0 and not self._alive():
                    raise ProtocolError("has ended") from None
                return False
            connection.settimeout(POLL_INTERVAL)
            channel = self._pending = Channel(connection, _MAX_MESSAGE_BYTES)
            channel.on_timeout = lambda: self._on_timeout(channel)
            self._timeouts, self._hello_received = 0, False
        match self._pending.poll():
            case None:
                return False
            case Hello(protocol.VERSION, kernel):
                self.kernel, self._hello_received = self.kernel or kernel or "unknown", True
                return True
        raise ProtocolError("speaks another version of the protocol")

    def _on_timeout(self, channel: Channel) -> None:
        if self.paused:
            channel.timeouts = 0
        self._check_timeout(channel.timeouts)

    def _check_timeout(self, timeouts: int) -> None:
        if self._closed:
            raise ProtocolError("was removed")
        if timeouts * POLL_INTERVAL > _RESPONSE_TIMEOUT:
            raise ProtocolError("stopped responding")


def reply(channel: Channel) -> Message:
    """The next message that is not `Busy`. Raises if it is `Failed`."""
    while isinstance(message := channel.receive(), Busy):
        pass
    _raise_if_failed(message)
    return message


def outcome(channel: Channel) -> bool:
    if not isinstance(message := reply(channel), Done):
        raise ProtocolError(f"sent an unexpected {type(message).__name__}")
    return message.result


def _raise_if_failed(message: Message | None) -> Message | None:
    if isinstance(message, Failed):
        raise ProtocolError(f"failed ({visible(message.cause[:200])})")
    return message


@contextmanager
def as_sandbox_lost() -> Iterator[None]:
    try:
        yield
    except ProtocolError as error:
        raise SandboxLost(f"The sandbox {error}; the job needs a new one.") from None
