"""One sandbox. Every method blocks, and may be called from any thread."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from midwatch.model.errors import SandboxLost, Unavailable
from midwatch.model.files.entry import Entry
from midwatch.model.files.read_first import Reads
from midwatch.sandbox import claims, machine, runtime
from midwatch.sandbox.container import Container
from midwatch.sandbox.control_channel import POLL_INTERVAL, ControlChannel, as_sandbox_lost
from midwatch.sandbox.trace.summary import TraceEntry
from midwatch.sandbox.trace.tracer import Tracer
from midwatch.sandbox.transfer import Area, Files
from midwatch.sandbox.types import Event, Exited, Job, Output, Tick
from midwatch.sandbox_image import layout, protocol
from midwatch.sandbox_image.protocol import Message
from midwatch.sandbox_image.wire import ProtocolError

_MEASURE_INTERVAL = 2.0
_EXIT_REPORT_TIMEOUT = 10
_SAMPLE_INTERVAL = 1.0
# Exit codes after SIGKILL and SIGTERM, and Docker's for a container that did not survive a reboot.
_OUTSIDE_EXITS = (137, 143, 255)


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
        self._peak_disk = 0
        self._measure_at = 0.0
        self._sample_at = 0.0
        # The last sample may have been taken after a kill, with messages still in the socket.
        self._memory_samples = deque[machine.Memory](maxlen=2)
        self._detached = False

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
            raise SandboxLost(f"The sandbox did not start {self._why_not_started()}.") from None
        runtime.check_kernel(self._control.kernel)

    def _why_not_started(self) -> str:
        if self.out_of_memory():
            cause = "out of memory"
        elif self.alive():
            load = machine.overload()
            cause = f"the host is overloaded: {load}" if load else "its agent never answered"
            return f"in time ({cause}); the operator can run `midwatch doctor`"
        else:
            cause = claims.text(self.container.last_log_line() or "no message", 200)
        return f"({cause}); check the task's memory and image, and run `midwatch doctor`"

    def reattach(self) -> None:
        """Take over a guest that an earlier worker process started."""
        self._control.paused = bool(self.container.state().get("Paused"))

    def detach(self) -> None:
        """Disconnect from the guest, which keeps running."""
        self._detached = True
        self._control.close()

    def send_files(self, area: Area, files: Iterable[tuple[Entry, Iterable[bytes]]]) -> None:
        """Counts them toward `disk_used`, since the guest reports that only once its job runs."""

        def counted(chunks: Iterable[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                self._claimed_disk += len(chunk)
                yield chunk

        super().send_files(area, ((entry, counted(chunks)) for entry, chunks in files))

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
        self._sample_memory()
        self._send_or_defer("start", start)
        self._measure_at = time.monotonic() + _MEASURE_INTERVAL

    def events(self, offset: int = 0) -> Iterator[Event]:
        """Yield the job's events from that output offset, up to and including `Exited`."""
        ticked, asked = time.monotonic(), 0
        with as_sandbox_lost():
            for message in self._control.stream(protocol.Follow(offset)):
                if message is not None and time.monotonic() >= self._sample_at:
                    self._sample_memory()
                match message:
                    case protocol.Output(1 | 2 as stream, data) if data:
                        offset += len(data)
                        yield Output(1 if stream == 1 else 2, data, offset)
                    case protocol.Ask() if asked < message.id <= protocol.MAX_ASKS:
                        asked = message.id
                        yield claims.ask(message)
                    case protocol.Usage(disk) if 0 <= disk < 2**63:
                        self._peak_disk, self._claimed_disk = self.peak_disk_used, disk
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

    def type_input(self, number: int, data: bytes, rows: int, columns: int) -> None:
        """The first call, before `start`, gives the job a terminal. A number counts only once."""
        self._send_or_defer(("input", number), protocol.Input(number, data, rows, columns))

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

    def disk_used(self, *, fresh: bool = False) -> int:
        """Bytes in use: the larger of the guest's latest report and the host's measurement."""
        if fresh or time.monotonic() >= self._measure_at:
            self._measure_at = time.monotonic() + _MEASURE_INTERVAL
            with suppress(Unavailable):
                self._measured_disk = self.container.min_disk_used()
            self._peak_disk = max(self._peak_disk, self.container.min_peak_disk_used())
        self._peak_disk = self.peak_disk_used
        return self.last_disk_used

    @property
    def peak_disk_used(self) -> int:
        return max(self._peak_disk, self.last_disk_used)

    @property
    def last_disk_used(self) -> int:
        return max(self._claimed_disk, self._measured_disk)

    def out_of_memory(self) -> bool:
        """Whether the kernel killed a sandbox that was lost, for lack of memory.

        On cgroup v2 Docker often misses that (moby issue 41929), so the kernel's count is read too.
        """
        deadline = time.monotonic() + _EXIT_REPORT_TIMEOUT
        while (state := self.container.state()).get("Running") and not state["OOMKilled"]:
            # If the guest responds, it is alive. Otherwise dockerd has not seen it exit yet.
            if self._control.paused or self._control.responds() or time.monotonic() > deadline:
                break
        samples, ended = self._memory_samples, state.get("Running") is False
        counted = ended and samples and machine.memory().oom_kills > samples[0].oom_kills
        return bool(state.get("OOMKilled") or counted)

    @property
    def host_memory_was_exhausted(self) -> bool:
        return any(sample.exhausted for sample in self._memory_samples)

    def ended_from_outside(self) -> bool:
        """False if a sandbox that was lost crashed, stalled or broke the protocol by itself."""
        if self._detached or not self._control.kernel:  # It may have timed out without a worker.
            return True
        state = self.container.state()
        return not state or (not state["Running"] and state["ExitCode"] in _OUTSIDE_EXITS)

    def trace(self, *, stored: int = 0, last: bool = False) -> list[TraceEntry] | None:
        """Audit entries for the job's system calls, after dropping the first `stored` entries.

        With `last` they end with the totals. None means that the trace was lost.
        """
        return self._tracer.entries(self.container.id, stored=stored, last=last)

    def reads(self) -> Reads | None:
        """Which workspace files the job has read so far. None if there is no trace."""
        return self._tracer.reads(self.container.id)

    def _sample_memory(self) -> None:
        self._sample_at = time.monotonic() + _SAMPLE_INTERVAL
        self._memory_samples.append(machine.memory())

    def _send_or_defer(self, key: object, message: Message) -> None:
        """Send a message. While the guest is paused, keep the latest per `key` until `resume`."""
        with self._pausing:
            if self._control.paused:
                self._deferred[key] = message
            else:
                self._control.call(message)
