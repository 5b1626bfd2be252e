"""One sandbox. Every method blocks, and may be called from any thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from midwatch.model.errors import SandboxLost, Unavailable
from midwatch.sandbox import claims, runtime
from midwatch.sandbox.container import Container
from midwatch.sandbox.control_channel import POLL_INTERVAL, ControlChannel, as_sandbox_lost
from midwatch.sandbox.trace.summary import TraceEntry
from midwatch.sandbox.trace.tracer import Tracer
from midwatch.sandbox.transfer import Files
from midwatch.sandbox.types import Event, Exited, Job, Output, Tick
from midwatch.sandbox_image import layout, protocol
from midwatch.sandbox_image.protocol import Message
from midwatch.sandbox_image.wire import ProtocolError

_MEASURE_INTERVAL = 2.0
_EXIT_REPORT_TIMEOUT = 10


class Sandbox(Files):
    def __init__(
        self, sandbox_id: str, container: Container, sockets: Path, tracer: Tracer
    ) -> None:
        super().__init__(ControlChannel(sockets / layout.CONTROL_SOCKET, self.alive))
        self.id = sandbox_id
        self.container = container
        self.gateway_socket = sockets / layout.GATEWAY_SOCKET
        self._tracer = tracer
        self._pausing = threading.RLock()
        self._deferred: dict[object, Message] = {}
        self._claimed_disk = 0
        self._measured_disk = 0
        self._measure_at = 0.0

    @property
    def image_id(self) -> str:
        return self.container.image_id

    def alive(self) -> bool:
        """False once it is known to have ended. Sandboxes outlive a dockerd that is down."""
        try:
            return bool(self.container.state().get("Running"))
        except Unavailable:
            return True

    def wait_ready(self) -> None:
        """Wait for a new guest's `Hello`."""
        self.container.state()
        try:
            self._control.wait_ready()
        except SandboxLost:
            cause = "out of memory" if self.out_of_memory() else self.container.last_log_line()
            raise SandboxLost(
                f"The sandbox did not start ({claims.text(cause or 'no message', 200)}); check "
                "the task's memory and image, and run `midwatch doctor`."
            ) from None
        runtime.check_kernel(self._control.kernel)

    def reattach(self) -> None:
        """Take over a guest that an earlier worker process started."""
        self._control.paused = bool(self.container.state().get("Paused"))

    def detach(self) -> None:
        """Disconnect from the guest, which keeps running."""
        self._control.close()

    def set_token(self, token: str) -> None:
        self._send_or_defer("token", protocol.SetToken(token))

    def start(self, job: Job) -> None:
        """Start the job, unless it was started before."""
        gates = {"install": job.gates.install, "pipe_to_shell": job.gates.pipe_to_shell}
        start = protocol.Start(
            list(job.argv),
            [f"{name}={value}" for name, value in job.env.items()],
            job.ca_pem,
            list(job.ports),
            [gate for gate, policy in gates.items() if policy != "allow"],
            [pattern for pattern, policy in job.gates.commands.items() if policy != "allow"],
        )
        self._send_or_defer("start", start)
        self._measure_at = time.monotonic() + _MEASURE_INTERVAL

    def events(self, offset: int = 0) -> Iterator[Event]:
        """Yield the job's events from that output offset, up to and including `Exited`."""
        ticked, asked = time.monotonic(), 0
        with as_sandbox_lost():
            for message in self._control.stream(protocol.Follow(offset)):
                match message:
                    case protocol.Output(1 | 2 as stream, data) if data:
                        offset += len(data)
                        yield Output(1 if stream == 1 else 2, data, offset)
                    case protocol.Ask() if asked < message.id <= protocol.MAX_ASKS:
                        asked = message.id
                        yield claims.ask(message)
                    case protocol.Usage(disk) if 0 <= disk < 2**63:
                        self._claimed_disk = disk
                    case protocol.Exited(code) if 0 <= code <= 255:
                        yield Exited(code)
                        return
                    case None | protocol.Busy():
                        pass
                    case _:
                        raise ProtocolError(f"sent an invalid {type(message).__name__}")
                if time.monotonic() - ticked >= POLL_INTERVAL:
                    ticked = time.monotonic()
                    yield Tick()

    def acknowledge(self, offset: int) -> None:
        """Confirm that output up to `offset` is stored. The guest buffers one `WINDOW` more."""
        self._send_or_defer("offset", protocol.Acknowledge(offset))

    def answer(self, ask_id: int, allowed: bool, message: str = "") -> None:
        self._send_or_defer(ask_id, protocol.Answer(ask_id, allowed, message))

    def stop_job(self, grace: timedelta | float = 0) -> None:
        """Send every process TERM, and KILL after `grace`. Returns when they have all ended."""
        seconds = grace.total_seconds() if isinstance(grace, timedelta) else grace
        self.resume()
        self._control.call(protocol.Stop(int(seconds * 1000)), duration=seconds)

    def pause(self) -> None:
        with self._pausing:
            if not self._control.paused:
                self.container.set_paused(True)
                self._control.paused = True

    def resume(self) -> None:
        with self._pausing:
            if self._control.paused:
                self.container.set_paused(False)
                self._control.paused = False
                deferred, self._deferred = self._deferred, {}
                # The token goes first, since the one that the guest has may be out of date.
                for key in sorted(deferred, key=lambda key: key != "token"):
                    self._control.call(deferred[key])

    def disk_used(self) -> int:
        """Bytes in use: the larger of the guest's latest report and the host's measurement."""
        if time.monotonic() >= self._measure_at:
            self._measure_at = time.monotonic() + _MEASURE_INTERVAL
            with suppress(Unavailable):
                self._measured_disk = self.container.min_disk_used()
        return max(self._claimed_disk, self._measured_disk)

    def out_of_memory(self) -> bool:
        """Whether the memory limit ended a sandbox that was lost."""
        deadline = time.monotonic() + _EXIT_REPORT_TIMEOUT
        while (state := self.container.state()).get("Running") and not state["OOMKilled"]:
            # If the guest responds, it is alive. Otherwise dockerd has not seen it exit yet.
            if self._control.paused or self._control.responds() or time.monotonic() > deadline:
                break
        return bool(state.get("OOMKilled"))

    def trace(self, *, stored: int = 0, last: bool = False) -> list[TraceEntry] | None:
        """Audit entries for the job's system calls, after dropping the first `stored` entries.

        With `last` they end with the totals. None means that the trace was lost.
        """
        return self._tracer.entries(self.container.id, stored=stored, last=last)

    def _send_or_defer(self, key: object, message: Message) -> None:
        """Send a message. While the guest is paused, keep the latest per `key` until `resume`."""
        with self._pausing:
            if self._control.paused:
                self._deferred[key] = message
            else:
                self._control.call(message)
