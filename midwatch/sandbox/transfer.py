"""Files, to and from a guest. Nothing here touches the host's disk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

from midwatch.model.errors import Damaged
from midwatch.model.files.entry import Entry, Kind
from midwatch.sandbox import claims
from midwatch.sandbox.control_channel import ControlChannel, as_lost, outcome, reply
from midwatch.sandbox.types import FileChanged, Unsupported
from midwatch.sandbox_image import protocol
from midwatch.sandbox_image.protocol import CHUNK, Data, Done, End, Finished, Item, Message
from midwatch.sandbox_image.wire import Broken, Channel

Area = Literal["workspace", "skill", "notes"]


class Files:
    """The half of a `Sandbox` that moves files."""

    def __init__(self, line: ControlChannel) -> None:
        self._line = line

    def send_files(self, area: Area, files: Iterable[tuple[Entry, Iterable[bytes]]]) -> None:
        """Write these, in place of what is there. Folders that are not named are made."""
        with self._line.request(protocol.PutFiles(area)) as channel:
            for entry, chunks in files:
                _send(channel, entry, chunks)
            channel.send(Done())
            outcome(channel)

    def protect(self, read_only: Iterable[bytes], writable: Iterable[bytes] | None = None) -> None:
        """Make paths read-only to the job, and with `writable`, all that is outside those too.

        The innermost path decides. A missing writable path is made as a folder if it ends in a
        slash. Otherwise the job has to make it, so its parent is left writable.
        """
        request = protocol.Protect(list(read_only), list(writable or ()), writable is not None)
        if request.read_only or request.confined:
            self._line.call(request)

    def list_files(self, most_bytes: int = 2**62) -> Iterator[Entry | Unsupported]:
        """The workspace. A hash is the guest's claim, and is left out past `most_bytes` in all."""
        with self._line.request(protocol.ListFiles(most_bytes)) as channel:
            yield from claims.tree(_until_done(channel))

    def read_files(self, paths: Sequence[bytes]) -> Iterator[tuple[Entry, Iterator[bytes]]]:
        """Those of `paths` that are files, in order. Each comes with exactly `size` bytes."""
        if not paths:
            return
        wanted = iter(paths)
        with self._line.request(protocol.ReadFiles(list(paths))) as channel:
            for message in _until_done(channel):
                entry = claims.entry(message)
                if entry.kind is not Kind.FILE or entry.path not in wanted:
                    raise Broken("sent a file that was not asked for")
                chunks = _content(channel, entry)
                yield entry, (chunk for chunk in chunks)  # Closing that one leaves `chunks` open.
                with suppress(FileChanged):
                    for _ in chunks:
                        pass

    def watch(self) -> Iterator[list[bytes]]:
        """Batches of files that the job has finished writing since it started.

        An empty batch comes at each beat without one. A path may come more than once.
        """
        with as_lost():
            for message in self._line.stream(protocol.Watch()):
                if message is not None and not isinstance(message, Finished | protocol.Busy):
                    raise Broken(f"sent {type(message).__name__} out of turn")
                yield list(map(claims.path, message.paths)) if isinstance(message, Finished) else []

    def replace_file(self, entry: Entry, chunks: Iterable[bytes], expected: bytes | None) -> bool:
        """Write one path, whole, unless the job is writing to it or has changed it.

        `expected` is the SHA-256 of the file that should be there, or None for nothing.
        """
        with self._line.request(protocol.Replace(entry.path, expected or b"")) as channel:
            _send(channel, entry, chunks)
            channel.flush()
            return outcome(channel)

    def remove_file(self, path: bytes, expected: bytes) -> bool:
        """Remove a file, on the same condition."""
        with self._line.request(protocol.Replace(path, expected)) as channel:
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
    with as_lost():
        while isinstance(message := reply(channel), Data) and 0 < len(message.data) <= left:
            left -= len(message.data)
            yield message.data
        if not isinstance(message, End) or (left and message.steady):
            raise Broken("sent a file of another size than it said")
    if not message.steady:
        raise FileChanged(entry.path)
