"""Files, to and from a guest. Nothing here touches the host's disk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

from midwatch.model.errors import Damaged
from midwatch.model.files.entry import Entry, Kind
from midwatch.sandbox import claims
from midwatch.sandbox.control_channel import ControlChannel, as_sandbox_lost, outcome, reply
from midwatch.sandbox.types import FileChanged, Unsupported
from midwatch.sandbox_image import protocol
from midwatch.sandbox_image.protocol import CHUNK, Data, Done, End, Finished, Item, Message
from midwatch.sandbox_image.wire import Channel, ProtocolError

Area = Literal["workspace", "skill", "notes"]


class Files:
    """The file transfer methods of a `Sandbox`."""

    def __init__(self, control: ControlChannel) -> None:
        self._control = control

    def send_files(self, area: Area, files: Iterable[tuple[Entry, Iterable[bytes]]]) -> None:
        """Write these files, replacing any that exist. Missing parent folders are created."""
        with self._control.request(protocol.PutFiles(area)) as channel:
            for entry, chunks in files:
                _send(channel, entry, chunks)
            channel.send(Done())
            outcome(channel)

    def protect(self, read_only: Iterable[bytes], writable: Iterable[bytes] | None = None) -> None:
        """Make paths read-only to the job. If `writable` is given, all other paths are too.

        The innermost path decides. A missing writable path is created as a folder if it ends in a
        slash. Otherwise the job has to create it, so its parent is left writable.
        """
        request = protocol.Protect(list(read_only), list(writable or ()), writable is not None)
        if request.read_only or request.confined:
            self._control.call(request)

    def list_files(self, max_bytes: int = 2**62) -> Iterator[Entry | Unsupported]:
        """List the workspace. Hashes are unverified, and are omitted after `max_bytes` in total."""
        with self._control.request(protocol.ListFiles(max_bytes)) as channel:
            yield from claims.tree(_until_done(channel))

    def read_files(self, paths: Sequence[bytes]) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        """Read the `paths` that are regular files, in order. Each has exactly `size` bytes."""
        if not paths:
            return
        wanted = iter(paths)
        with self._control.request(protocol.ReadFiles(list(paths))) as channel:
            for message in _until_done(channel):
                entry = claims.entry(message)
                if entry.kind is not Kind.FILE or entry.path not in wanted:
                    raise ProtocolError("sent a file that was not asked for")
                chunks = _content(channel, entry)
                # Closing the wrapper leaves `chunks` open.
                yield entry, (chunk for chunk in chunks)
                with suppress(FileChanged):
                    for _ in chunks:
                        pass

    def watch(self) -> Iterator[list[bytes]]:
        """Batches of files that the job has finished writing since it started.

        An empty batch comes when a poll finds none. A path may come more than once.
        """
        with as_sandbox_lost():
            for message in self._control.stream(protocol.Watch()):
                if message is not None and not isinstance(message, Finished | protocol.Busy):
                    raise ProtocolError(f"sent an unexpected {type(message).__name__}")
                yield list(map(claims.path, message.paths)) if isinstance(message, Finished) else []

    def replace_file(self, entry: Entry, chunks: Iterable[bytes], expected: bytes | None) -> bool:
        """Write one path atomically, unless the job is writing to it or has changed it.

        `expected` is the SHA-256 of the file that should be there, or None for nothing.
        """
        with self._control.request(protocol.Replace(entry.path, expected or b"")) as channel:
            _send(channel, entry, chunks)
            channel.flush()
            return outcome(channel)

    def remove_file(self, path: bytes, expected: bytes) -> bool:
        """Remove a file, unless the job is writing to it or has changed it."""
        with self._control.request(protocol.Replace(path, expected)) as channel:
            channel.send(Done())
            return outcome(channel)


def _send(channel: Channel, entry: Entry, chunks: Iterable[bytes]) -> None:
    size = entry.size if entry.kind is Kind.FILE else 0
    channel.queue(Item(entry.path, entry.kind, entry.mode, entry.mtime_ns, size, b"", entry.target))
    if entry.kind is not Kind.FILE:
        return
    for chunk in chunks:
        size -= len(chunk)
        for at in range(0, len(chunk), CHUNK):
            channel.queue(Data(chunk[at : at + CHUNK]))
    if size:
        raise Damaged(
            f"{entry.path!r} is not as long as its record says; run `midwatch files verify`."
        )
    channel.queue(End())


def _until_done(channel: Channel) -> Iterator[Message]:
    while not isinstance(message := reply(channel), Done):
        yield message


def _content(channel: Channel, entry: Entry) -> Iterator[bytes]:
    left = entry.size
    with as_sandbox_lost():
        while isinstance(message := reply(channel), Data) and 0 < len(message.data) <= left:
            left -= len(message.data)
            yield message.data
        if not isinstance(message, End) or (left and message.unchanged):
            raise ProtocolError("sent a file whose size differs from its header")
    if not message.unchanged:
        raise FileChanged(entry.path)
