"""A pack: sealed chunks one after another, then their sealed index, then that index's length."""

import re
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import attrgetter
from typing import NamedTuple

import msgspec

from midwatch.model.errors import Damaged
from midwatch.model.units import KiB
from midwatch.storage import layout
from midwatch.storage.bucket import Bucket
from midwatch.storage.compression import compress, decompress
from midwatch.storage.sealing import BUFFER_MARGIN, TenantKey

_ID = re.compile(r"0[0-9a-f]{31}")  # The time in seconds, then random digits.
_TRAILER = 4
_MAX_GAP = 256 * KiB  # Reading this many unwanted bytes costs less than another request.


class ChunkLocation(NamedTuple):
    chunk: bytes
    offset: int
    length: int


@dataclass(frozen=True)
class Pack:
    id: str
    size: int
    locations: list[ChunkLocation]


def written_at(pack_id: str) -> datetime:
    return datetime.fromtimestamp(int(pack_id[:10], 16), UTC)


class Packs:
    """One tenant's packs."""

    def __init__(self, bucket: Bucket, key: TenantKey, tenant_id: str) -> None:
        self.key = key
        self._bucket = bucket
        self._tenant_id = tenant_id

    def write(self, chunks: Mapping[bytes, bytes]) -> Pack:
        pack_id = f"{int(time.time()):010x}{secrets.token_hex(11)}"
        name, parts, locations, offset = self.name(pack_id), [], [], 0
        for chunk, plain in chunks.items():
            parts.append(self.key.seal(_sealed_as(name, chunk), compress(plain)))
            locations.append(ChunkLocation(chunk, offset, len(parts[-1])))
            offset += len(parts[-1])
        index = self.key.seal(name, msgspec.msgpack.encode(locations))
        data = b"".join((*parts, index, len(index).to_bytes(_TRAILER)))
        self._bucket.put(name, data)
        return Pack(pack_id, len(data), locations)

    def read(self, pack_id: str, locations: list[ChunkLocation]) -> Iterator[tuple[bytes, bytes]]:
        """These chunks and their content, with one request for those that lie close together."""
        groups: list[list[ChunkLocation]] = []
        end = 0
        for location in sorted(locations, key=attrgetter("offset")):
            if not groups or location.offset - end > _MAX_GAP:
                groups.append([])
            groups[-1].append(location)
            end = location.offset + location.length
        # Reuse one buffer: allocating one per chunk costs more than decrypting the chunk.
        buffer = memoryview(
            bytearray(max((loc.length for loc in locations), default=0) + BUFFER_MARGIN)
        )
        name = self.name(pack_id)
        for group in groups:
            start, end = group[0].offset, group[-1].offset + group[-1].length
            data = memoryview(self._bucket.get_range(name, start, end - start))
            for chunk, offset, length in group:
                sealed = data[offset - start : offset - start + length]
                yield chunk, decompress(self.key.open_into(buffer, _sealed_as(name, chunk), sealed))

    def index(self, pack_id: str, size: int) -> Pack:
        """Read the index that is stored in the pack itself."""
        name = self.name(pack_id)
        tail = self._bucket.get_range(name, size - _TRAILER, _TRAILER) if size > _TRAILER else b""
        length = int.from_bytes(tail)
        if not 0 < length <= size - _TRAILER:
            raise Damaged(f"The stored object {name} is cut off; restore it from a backup.")
        sealed = self._bucket.get_range(name, size - _TRAILER - length, length)
        locations = msgspec.msgpack.decode(self.key.open(name, sealed), type=list[ChunkLocation])
        return Pack(pack_id, size, locations)

    def sizes(self) -> dict[str, int]:
        """Every pack in the bucket, by id."""
        prefix = self.name("")
        sizes = {found.name.removeprefix(prefix): found.size for found in self._bucket.list(prefix)}
        return {pack_id: size for pack_id, size in sizes.items() if _ID.fullmatch(pack_id)}

    def delete(self, pack_id: str) -> None:
        self._bucket.delete([self.name(pack_id)])

    def name(self, pack_id: str) -> str:
        return layout.pack(self._tenant_id, pack_id)


def _sealed_as(pack_name: str, chunk: bytes) -> str:
    return f"{pack_name}#{chunk.hex()}"
