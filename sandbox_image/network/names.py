"""A DNS server with no upstream, so no data leaks by DNS. Each name gets a made-up address."""

import re
import socket
import struct

_HEADER = struct.Struct("!6H")
_REPLY, _OPCODE, _RECURSE = 0x8000, 0x7800, 0x0100
_ANSWERED = _REPLY | 0x0480  # Authoritative, and recursion is available.
_MALFORMED, _NO_SUCH_NAME, _NOT_IMPLEMENTED = 1, 3, 4
_A_IN = b"\x00\x01\x00\x01"
# A pointer to the name in the question, its type and class, a TTL of 60 s, and the data length.
_RECORD = b"\xc0\x0c" + _A_IN + struct.pack("!IH", 60, 4)
_LABEL = re.compile(rb"[a-z0-9_-]{1,63}")
_MAX_NAME_BYTES = 255

# Clients that guard against request forgery refuse private and reserved addresses, so these are
# public. They belong to the US Department of Defense, which serves nothing on them. In a sandbox
# they are addresses of the loopback interface, the only interface that there is.
OWN_ADDRESS, PREFIX_LENGTH = socket.inet_aton("28.128.0.1"), 15
_MAX_NAMES = 100_000


class Names:
    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._given = 0

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    def address_of(self, name: str) -> str:
        if name == "localhost" or name.endswith(".localhost"):
            return "127.0.0.1"
        if name not in self._addresses:
            address = socket.inet_ntoa(
                (int.from_bytes(OWN_ADDRESS) + 1 + self._given % _MAX_NAMES).to_bytes(4, "big")
            )
            self._given += 1
            self._addresses.pop(self._names.get(address, ""), None)
            self._addresses[name], self._names[address] = address, name
        return self._addresses[name]

    def answer(self, query: bytes) -> bytes | None:
        """The reply to a datagram, or None if it should be ignored."""
        if len(query) < _HEADER.size:
            return None
        ident, flags, questions, *_ = _HEADER.unpack_from(query)
        if flags & _REPLY:
            return None

        def reply(code: int, question: bytes = b"", record: bytes = b"") -> bytes:
            bits = _ANSWERED | flags & (_OPCODE | _RECURSE) | code
            return _HEADER.pack(ident, bits, bool(question), bool(record), 0, 0) + question + record

        if flags & _OPCODE:
            return reply(_NOT_IMPLEMENTED)
        labels, question = _question(query[_HEADER.size :])
        if questions != 1 or not question:
            return reply(_MALFORMED)
        if not labels or labels[-1] == b"arpa" or not all(map(_LABEL.fullmatch, labels)):
            return reply(_NO_SUCH_NAME, question)
        if not question.endswith(_A_IN):
            return reply(0, question)
        address = self.address_of(b".".join(labels).decode())
        return reply(0, question, _RECORD + socket.inet_aton(address))


def _question(data: bytes) -> tuple[list[bytes], bytes]:
    """The labels of the first question, and its bytes, which are empty if it is malformed."""
    labels: list[bytes] = []
    at = 0
    while at < min(len(data), _MAX_NAME_BYTES) and data[at] < 64:
        if data[at] == 0:
            end = at + 1 + len(_A_IN)
            return labels, data[:end] if end <= len(data) else b""
        labels.append(data[at + 1 : at + 1 + data[at]].lower())
        at += 1 + data[at]
    return [], b""
