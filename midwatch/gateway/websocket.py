"""One side of an open WebSocket, as whole messages. The library answers pings and closes."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import NamedTuple

from websockets.frames import DATA_OPCODES, Close, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from midwatch.gateway.dialer import Streams
from midwatch.gateway.messages import PIECE_SIZE


class Message(NamedTuple):
    data: bytes
    binary: bool = False


class WebSocket:
    def __init__(
        self, side: Side, streams: Streams, max_size: int, on_bytes: Callable[[int, int], None]
    ) -> None:
        """`side` is the gateway's role. `on_bytes` gets the numbers of bytes sent and received."""
        self._protocol = Protocol(side, max_size=max_size)
        self._reader, self._writer = streams
        self._on_bytes = on_bytes

    @property
    def is_open(self) -> bool:
        return self._protocol.state is State.OPEN and not self._writer.is_closing()

    @property
    def close_received(self) -> Close | None:
        return self._protocol.close_rcvd

    async def messages(self, early: bytes) -> AsyncIterator[Message]:
        """Ends when the peer closes or fails. `early` is what came along with the handshake."""
        parts, binary, data = bytearray(), False, early
        with suppress(OSError):
            while data := data or await self._reader.read(PIECE_SIZE):
                self._on_bytes(0, len(data))
                self._protocol.receive_data(data)
                data = b""
                await self._flush()
                for frame in self._protocol.events_received():
                    if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                        if frame.opcode is not Opcode.CONT:
                            binary = frame.opcode is Opcode.BINARY
                        parts += frame.data
                        if frame.fin:
                            yield Message(bytes(parts), binary)
                            parts.clear()
                if self._protocol.state is not State.OPEN:
                    return

    async def send(self, message: Message) -> None:
        """Does nothing once the peer is gone."""
        if self.is_open:
            send = self._protocol.send_binary if message.binary else self._protocol.send_text
            send(message.data)
            await self._flush()

    def close(self, like: Close | None) -> None:
        """Forward the other side's close frame. With none, just close the connection."""
        if like and self.is_open:
            stated = like.code != CloseCode.NO_STATUS_RCVD
            self._protocol.send_close(like.code if stated else None, like.reason)
            self._write()
        self._writer.close()

    async def _flush(self) -> None:
        if self._write():
            with suppress(OSError):
                await self._writer.drain()

    def _write(self) -> bool:
        data = b"".join(self._protocol.data_to_send())
        if sending := bool(data) and not self._writer.is_closing():
            self._writer.write(data)
            self._on_bytes(len(data), 0)
        return sending
