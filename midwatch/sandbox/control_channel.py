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
from midwatch.sandbox_image.wire import Broken, Channel

BEAT = 0.1  # No call on a socket blocks for longer.
_SILENCE = 90  # Seconds. A guest whose job takes all its CPU is slow, and not yet lost.
_LARGEST_MESSAGE = 2 * protocol.CHUNK


class ControlChannel:
    """Hands out the connections that the guest dials, one for each request.

    `alive` says whether the guest may yet dial. While `paused` is set, silence is no fault.
    """

    def __init__(self, path: Path, alive: Callable[[], bool]) -> None:
        self._alive = alive
        self._accepting = threading.Lock()
        self._greeting: Channel | None = None
        self._greeted = False
        self._beats = 0
        self._quiet = 0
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
        self._listener.settimeout(BEAT)

    def close(self) -> None:
        self._closed = True
        with self._accepting:
            self._listener.close()
            if self._greeting:
                self._greeting.close()

    def wait_ready(self) -> None:
        """Wait until the guest has dialled, and leave that connection for the first request."""
        with self._accepting, as_lost():
            while not self.kernel:
                self._greet()

    def dialled(self) -> bool:
        """Whether the guest is there to answer, within a beat or two."""
        with suppress(Broken):
            if channel := self._take():
                with channel:
                    channel.send(Busy())
                    return isinstance(channel.poll(), Done)
        time.sleep(BEAT)
        return False

    @contextmanager
    def request(self, message: Message) -> Iterator[Channel]:
        with as_lost():
            while (channel := self._take()) is None:
                pass
            with channel:
                channel.send(message)
                yield channel

    def call(self, message: Message, takes: float = 0) -> None:
        """A request that is soon done, so that a guest cannot hold its caller by seeming busy."""
        with self.request(message) as channel:
            deadline = time.monotonic() + takes + _SILENCE
            while not isinstance(_unless_failed(channel.poll()), Done):
                if self.paused:
                    deadline = time.monotonic() + takes + _SILENCE
                elif time.monotonic() > deadline:
                    raise Broken("fell silent")

    def stream(self, message: Message) -> Iterator[Message | None]:
        """The replies to a request that may take any time, and None for each beat without one."""
        with as_lost():
            while (channel := self._take()) is None:
                yield None
            with channel:
                channel.send(message)
                channel.on_quiet = lambda: self._check(0)
                while True:
                    yield _unless_failed(channel.poll())

    def _take(self) -> Channel | None:
        if not self._accepting.acquire(timeout=BEAT):
            return None
        try:
            if not (self._greeting and self._greeted) and not self._greet():
                return None
            channel, self._greeting = self._greeting, None
            return channel
        finally:
            self._accepting.release()

    def _greet(self) -> bool:
        """Take one step toward a connection on which the guest has said hello."""
        self._check(self._quiet)
        if self._greeting is None:
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                self._quiet = 0 if self.paused else self._quiet + 1
                self._beats += 1
                if self._beats % 5 == 0 and not self._alive():
                    raise Broken("has ended") from None
                return False
            connection.settimeout(BEAT)
            channel = self._greeting = Channel(connection, _LARGEST_MESSAGE)
            channel.on_quiet = lambda: self._wait_for(channel)
            self._quiet, self._greeted = 0, False
        match self._greeting.poll():
            case None:
                return False
            case Hello(protocol.VERSION, kernel):
                self.kernel, self._greeted = self.kernel or kernel or "unknown", True
                return True
        raise Broken("speaks another version of the protocol")

    def _wait_for(self, channel: Channel) -> None:
        if self.paused:
            channel.quiet = 0
        self._check(channel.quiet)

    def _check(self, quiet: int) -> None:
        if self._closed:
            raise Broken("was removed")
        if quiet * BEAT > _SILENCE:
            raise Broken("fell silent")


def reply(channel: Channel) -> Message:
    """The next message that says anything."""
    while isinstance(message := channel.receive(), Busy):
        pass
    _unless_failed(message)
    return message


def outcome(channel: Channel) -> bool:
    if not isinstance(message := reply(channel), Done):
        raise Broken(f"sent {type(message).__name__} out of turn")
    return message.result


def _unless_failed(message: Message | None) -> Message | None:
    if isinstance(message, Failed):
        raise Broken(f"failed ({visible(message.cause[:200])})")
    return message


@contextmanager
def as_lost() -> Iterator[None]:
    try:
        yield
    except Broken as error:
        raise SandboxLost(f"The sandbox {error}; the job needs a new one.") from None
